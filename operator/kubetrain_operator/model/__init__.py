"""Small frozen views of what the API server holds."""
