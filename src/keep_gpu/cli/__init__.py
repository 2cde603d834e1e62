"""The command line, which parses, calls the library and prints."""
