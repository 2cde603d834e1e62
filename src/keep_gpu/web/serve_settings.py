"""The options of `serve`, and its address. Importing this loads no web library."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.errors import SettingsError
from keep_gpu.ledger.locations import default_ledger
from keep_gpu.options import checked, whole_number
from keep_gpu.system import files

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    host: str
    port: int
    ledger: Path
    allowed_hosts: tuple[str, ...]
    read_only: bool
    simulate: int | None

    @classmethod
    def parse(
        cls,
        host: str | None,
        port: str | None,
        ledger: str | None,
        allowed_hosts: Sequence[str] | None,
        *,
        read_only: bool,
        simulate: int | None,
        system: bool = False,
    ) -> "ServeSettings":
        """`None` means the default. `system`: for the system service."""
        default = default_ledger(system=system, simulated=bool(simulate))
        return cls(
            host=DEFAULT_HOST if host is None else checked("--host", _parse_host, host),
            port=DEFAULT_PORT if port is None else checked("--port", whole_number(0, 65535), port),
            ledger=files.absolute(ledger) if ledger else default,
            allowed_hosts=tuple(
                checked("--allow-host", _parse_host, name) for name in allowed_hosts or ()
            ),
            read_only=read_only,
            simulate=simulate,
        )

    def to_flags(self) -> list[str]:
        flags = ["--host", self.host, "--port", str(self.port), "--ledger", str(self.ledger)]
        for name in self.allowed_hosts:
            flags += ["--allow-host", name]
        if self.simulate:
            flags += ["--simulate", str(self.simulate)]
        return [*flags, "--read-only"] if self.read_only else flags


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str | None = None

    @property
    def public(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}/" if ":" in host else f"http://{host}:{self.port}/"

    @property
    def private(self) -> str | None:
        """The address with the token, in a fragment, which is in no request, log or referrer."""
        return self.token and f"{self.public}#token={self.token}"


def _parse_host(value: str) -> str:
    name = value.strip().lower()
    try:
        return str(ipaddress.ip_address(name.strip("[]")))
    except ValueError:
        if re.fullmatch(r"\w[\w-]{0,62}(\.[\w-]{1,63})*", name, re.ASCII):
            return name
    raise SettingsError(f"{value!r} is not an IP address or a host name; give no port or scheme")
