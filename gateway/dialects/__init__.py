"""The APIs that clients speak. Each parses into `GenerationRequest` and formats a `Reply`."""
