"""Looking after this machine: the state folder, the service, backups and `swb doctor`."""
