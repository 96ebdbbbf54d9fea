"""The limit on a schema's optional properties."""

import pytest

from common.errors import RequestError
from gateway.output.formats import STYLES
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.request import Tool, Tools


@pytest.mark.parametrize("style", ["hermes", "qwen_xml"])
def test_too_many_optional_arguments_refuse_a_strict_tool_and_loosen_another(style):
    def grammar(required, *, is_strict):
        properties = {f"p{n}": {"type": "integer"} for n in range(2501)}
        tool = Tool("f", "", {"properties": properties, "required": required}, is_strict)
        return constrain(Syntax(), STYLES[style], Tools([tool]), None)[0]

    assert "p2500" in grammar(["p0"], is_strict=True)
    assert "p2500" not in grammar([], is_strict=False)
    with pytest.raises(RequestError, match="2501 optional properties, and may have 2500"):
        grammar([], is_strict=True)
