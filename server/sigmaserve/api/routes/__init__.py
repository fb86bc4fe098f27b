"""The route handlers: each reads the body, calls the service, and builds the response."""
