"""A caller's prediction as drafter."""

import pytest

from tests.support.scripted import SIZE, Rig, always_wrong, flat_cost, job, perfect, says
from tests.worker.speculation.drafters.test_ngram import PASSAGE

EDITS = {
    "none": PASSAGE,
    "replaced": PASSAGE[:60] + b"#" + PASSAGE[61:140] + b"##" + PASSAGE[142:],
    "inserted": PASSAGE[:100] + b"0123456789" + PASSAGE[100:],
    "deleted": PASSAGE[:40] + PASSAGE[130:],
    "moved": PASSAGE[100:] + PASSAGE[:100],
    "with a preamble": b"HERE IT IS:\n" + PASSAGE,
    "continued": PASSAGE + b"0123456789",
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("speculate", ["auto", 15])
def test_a_prediction_finds_its_place_again_after_an_edit(edit, speculate):
    reply = EDITS[edit]
    rig = Rig(says(reply), speculate=speculate, cost=flat_cost)
    result = rig.run(job(max_tokens=300, prediction=PASSAGE))
    assert result.text.encode() == reply
    new_tokens = sum(token not in PASSAGE for token in reply)
    assert result.steps <= len(reply) / 16 + new_tokens + 7
    assert result.ending.timings.prediction_accepted >= len(reply) - result.steps - 2


def test_among_equal_lines_it_goes_on_from_the_place_of_the_edit():
    lines = [b"x = f(" + bytes([letter]) * 4 + b");\n" for letter in b"ABCDEGHIJK"]
    prediction = b"".join(lines)
    reply = prediction.replace(b"f(", b"g(")
    result = Rig(says(reply), speculate=15).run(job(max_tokens=300, prediction=prediction))
    # One pass finds each edit, and one finds the place.
    assert result.steps <= 2 * len(lines) + 2


def test_the_counts_are_of_predicted_tokens_that_the_target_verified():
    result = Rig(says(b"abcdefgh"), speculate=3).run(job(prediction=b"abcdefXY"))
    timings = result.ending.timings
    # The prompt's pass gives a. Then bcd is kept with e; of fXY only f.
    assert (timings.prediction_proposed, timings.prediction_accepted) == (6, 4)


@pytest.mark.parametrize("draft", [always_wrong, perfect(says(PASSAGE))])
@pytest.mark.parametrize("speculate", ["auto", 7])
def test_a_right_prediction_is_used_beside_a_draft_model(draft, speculate):
    result = Rig(says(PASSAGE), draft, speculate=speculate).run(
        job(max_tokens=300, prediction=PASSAGE)
    )
    assert result.ending.timings.prediction_accepted > 0.75 * len(PASSAGE)


def test_a_wrong_prediction_changes_no_text_and_costs_next_to_nothing():
    plain, misled = Rig(), Rig(speculate="auto")
    options = {"prompt": b"other", "max_tokens": 400, "temperature": 5.0}
    assert misled.run(job(prediction=PASSAGE, **options)).text == plain.run(job(**options)).text
    assert misled.clock.now < 1.02 * plain.clock.now


def test_a_prediction_outside_the_vocabulary_is_refused():
    assert "vocabulary" in Rig(speculate="auto").run(job(prediction=[1, SIZE])).ending.message


def test_a_prediction_that_is_also_in_the_prompt_gets_the_credit():
    rig = Rig(says(PASSAGE, len(PASSAGE)), speculate="auto")
    for name in "ab":  # lookup earns its trust first
        rig.run(job(name, PASSAGE, 300))
    timings = rig.run(job("c", PASSAGE, 300, prediction=PASSAGE)).ending.timings
    assert timings.prediction_accepted == timings.accepted > 0.8 * len(PASSAGE)
