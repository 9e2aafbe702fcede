"""`swb install` and `swb uninstall`: editing the settings files of a harness."""
