"""The decode loop, which joins an engine to its link."""

from worker.engine.engine import Engine
from worker.link.link import Link


def serve(engine: Engine, link: Link) -> None:
    """Runs until the link's inbox is closed."""

    def publish() -> None:
        events, wants_jobs = engine.take_events(), not engine.is_short_of_cells
        link.send(events, engine.report(), engine.cache_summary(), wants_jobs=wants_jobs)

    if engine.speculates:
        engine.use_remote_drafters(*link.open_post())
    publish()
    link.start()
    try:
        while not link.inbox.is_closed:
            mail = link.inbox.take(wait=engine.is_idle)
            for job in mail.jobs:
                engine.admit(job)
            for request_id in mail.cancels:
                engine.cancel(request_id)
            if any(mail):
                publish()  # a freed slot is announced now, not a step later
            elif not engine.is_idle:
                engine.step()
                publish()
    except BaseException:
        link.close(has_failed=True)
        raise
    link.close()
    if link.crash:
        raise link.crash
