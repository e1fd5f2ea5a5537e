"""How long a server is waited for, unless the user says otherwise."""

READY_SECONDS = 3600
REQUEST_SECONDS = 300
HEALTH_SECONDS = 30  # /health generates a token
