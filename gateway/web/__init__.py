"""HTTP mechanics that every route shares: bodies, responses and the OpenAPI description."""
