"""An error's body, in the form of OpenAI's that most dialects have."""

from common.errors import RequestError
from gateway.dialects.fields import Json


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
