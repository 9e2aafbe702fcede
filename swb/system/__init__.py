"""What any program needs of the operating system: files, locks, processes, the environment."""
