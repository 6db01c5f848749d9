"""Where this package meets the private names and the process-wide state of the libraries that it builds on."""
