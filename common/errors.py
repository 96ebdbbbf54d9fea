"""The two kinds of error that a person is meant to read."""


class SetupError(Exception):
    """A command cannot go on. The message is one line that names the cause."""


class RequestError(Exception):
    """A request cannot be served. `param` names the field at fault, if one is."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str = "invalid_request",
        request_id: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.request_id = request_id  # if the request had been queued
        self.retry_after = retry_after  # in seconds
