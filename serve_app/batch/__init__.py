"""Bulk jobs: a file of prompts in, a file of replies out, by way of the HTTP API."""
