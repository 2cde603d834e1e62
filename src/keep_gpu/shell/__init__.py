"""Work in a hold by hand: `opening` starts a shell, and `watcher` follows its hold for it."""
