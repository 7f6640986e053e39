"""The command line. Its flags are public; these modules are private."""
