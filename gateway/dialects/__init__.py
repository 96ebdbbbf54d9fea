"""The APIs that clients speak. Each has `requests`, which parses a body into a `GenerationRequest`,
`replies`, which formats a `Reply`, and `routes`. The modules here are shared."""
