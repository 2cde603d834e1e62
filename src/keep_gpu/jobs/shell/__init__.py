"""`keep-gpu shell`: `opening` starts it, `watcher` follows its hold, and hooks join the two."""
