"""The API key and the address to send it to, from the environment or a dotenv file."""

import io
import ipaddress
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from dotenv import dotenv_values

from keep_gpu.errors import SettingsError
from keep_gpu.system import files

log = logging.getLogger(__name__)

KEY_VARIABLE = "RUNPOD_API_KEY"
URL_VARIABLE = "RUNPOD_API_BASE_URL"
DEFAULT_URL = "https://api.runpod.io"

_SHORTEST_SECRET = 6  # anything shorter is a placeholder, and hiding it would garble plain words


@dataclass(frozen=True)
class Account:
    key: str = field(repr=False)
    base_url: str
    key_source: str = KEY_VARIABLE

    @classmethod
    def load(cls, env_file: Path | None = None) -> "Account":
        """A file that is named must hold the key: falling back could bill another account."""
        values = _read(env_file) if env_file else os.environ
        source = f"{KEY_VARIABLE} in {env_file}" if env_file else KEY_VARIABLE
        key = (values.get(KEY_VARIABLE) or "").strip()
        if not key:
            raise SettingsError(
                f"{env_file} gives no key; it needs a line {KEY_VARIABLE}=your-key"
                if env_file
                else f"no RunPod API key; set {KEY_VARIABLE}, or name a file with --env-file"
            )
        # Checked here because the HTTP library would quote the header that it rejects.
        if stray := re.search(r"[^A-Za-z0-9._~+/=-]", key):
            raise SettingsError(
                f"{source} is not a key: character {stray.start() + 1} is a space, line break, "
                "quotation mark or other sign that keys do not have; copy the key again"
            )
        url = values.get(URL_VARIABLE) or os.environ.get(URL_VARIABLE) or DEFAULT_URL
        account = cls(key, _checked_url(url), source)
        if urlsplit(account.base_url).scheme == "http" and not account.is_local:
            log.warning("%s is plain http, so the key travels unencrypted", URL_VARIABLE)
        return account

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def redact(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= _SHORTEST_SECRET else text

    def redact_log(self, logger: logging.Logger) -> None:
        """Keep the key out of all that this logger writes from now on."""

        def hide_key(record: logging.LogRecord) -> bool:
            record.msg, record.args = self.redact(record.getMessage()), ()
            return True

        logger.addFilter(hide_key)


def _checked_url(url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/v2")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[^!-~]|[@?#]", url):
        # Not repeated in the message: it may hold a password, or be the key in the wrong variable.
        raise SettingsError(f"{URL_VARIABLE} is not a scheme and a host, like {DEFAULT_URL}")
    return url


def _read(path: Path) -> Mapping[str, str | None]:
    return dotenv_values(stream=io.StringIO(files.read_text(path)), interpolate=False)
