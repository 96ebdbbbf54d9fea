"""How the commands that are clients address a server."""


def base_url(text: str) -> str:
    """Takes HOST:PORT too, and the URL that an OpenAI client is given."""
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
