"""What the engine does about logits that are not finite."""

import numpy as np
import pytest
from msgspec.structs import replace

from common.errors import DamagedModelError
from common.protocol.messages import Declined, Failed
from tests.support.scripted import SIZE, Rig, babble, job, says

NAN = np.full(SIZE, np.nan, np.float32)
POISON = ord("!")


class Contagious(Rig):
    """As in llama.cpp, once a token has left NaN in a cell, all logits are NaN until a clear."""

    def __init__(self, **options):
        super().__init__(lambda context: NAN if self.is_spoilt else babble(context), **options)
        self.is_spoilt = False
        self.target.during_pass = self._spoil
        self.target.memory.clear = lambda: setattr(self, "is_spoilt", False)

    def _spoil(self):
        self.is_spoilt |= any(POISON in span.tokens for span in self.target.passes[-1])


@pytest.mark.parametrize("place", range(3))
def test_only_the_request_that_brings_nan_is_declined(place):
    mates = [job("a", b"a"), job("b", b"b", temperature=1.0)]
    rig = Contagious(speculate=3)
    rig.admit(*mates[:place])
    rig.step(3)
    rig.run(job("bad", b"x!"), *mates[place:])
    assert isinstance(rig.results["bad"].ending, Declined)
    for mate in mates:
        assert rig.results[mate.id].text == Rig().run(mate).text


def test_a_cancelled_suspect_leaves_no_nan_for_the_next():
    rig = Contagious()
    rig.admit(job("bad", b"!" * 1000), job("good"))
    while rig.engine.report()[1].state != "paused":
        rig.step()
    rig.step()
    rig.cancel("bad")
    rig.run()
    assert rig.results["good"].text == Rig().run(job()).text


def test_a_declined_request_keeps_back_the_start_of_a_stop_string():
    script = says(b"abST")
    rig = Rig(lambda context: NAN if bytes(context).endswith(b"ST") else script(context))
    result = rig.run(job(stop=["STOP"]))
    assert (result.text, type(result.ending)) == ("ab", Declined)


@pytest.mark.parametrize("grammar", [None, 'start: "abc"'])
def test_a_model_that_fails_its_check_ends_no_request(grammar):
    rig = Rig(lambda context: NAN)
    with pytest.raises(DamagedModelError, match="not finite"):
        rig.run(replace(job(), grammar=grammar, shows_tags=True))
    assert rig.engine.take_events() == []


@pytest.mark.parametrize("grammar", [None, 'start: "abc"', "nonsense"])
def test_a_callers_own_mistake_is_never_the_models(grammar):
    banned = replace(job(banned=list(range(SIZE))), grammar=grammar, shows_tags=True)
    assert type(Rig().run(banned).ending) is Failed
