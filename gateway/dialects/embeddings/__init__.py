"""Embeddings and reranking, as OpenAI, Jina, Cohere, TEI and llama-server have them."""
