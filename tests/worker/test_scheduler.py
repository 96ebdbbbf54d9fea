from tests.support.scripted import Rig, job


def chunks(rig):
    return [sum(len(span.tokens) for span in spans) for spans in rig.target.passes]


def test_a_lone_prompt_is_read_in_whole_attention_tiles_with_the_odd_rows_first():
    rig = Rig()
    rig.run(job(prompt=b"x" * 150, max_tokens=1))
    assert chunks(rig) == [22, 64, 64]


def test_a_slow_model_keeps_its_steps_short_instead():
    rig = Rig(cost=lambda rows: 0.1 + 0.1 * rows)
    rig.run(job(prompt=b"x" * 150, max_tokens=1))
    assert max(chunks(rig)) <= 16
