"""The HTTP interface to the service. No other package imports FastAPI, Starlette or uvicorn."""
