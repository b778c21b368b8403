"""What users touch: the HTTP API, the Serve application and the command line."""
