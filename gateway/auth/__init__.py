"""Who may call the gateway: API keys, and the middleware that checks them."""
