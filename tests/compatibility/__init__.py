"""Checks that today's code still serves what earlier releases offered, and opens what they stored.

Each folder in `releases/` is named after a released commit, and was written by that commit's code:

    commands.json    each command's flags, variables and settings keys
    routes.json      each route and method, with the fields of its request body
    metrics.json     each metric, with its type and labels
    redis.json       a fleet's Redis, with requests that are queued, running and finished
    replies.json     what the release answered about the finished ones
    drafts.json      one message of each kind between a worker and a remote drafter
    browser.json     the chat page's local storage
    settings.toml    the settings file that the fleet ran with
    keys.toml        its keys file
    cache/           model manifests, and the measurements of costs and pairs

Every test runs once for each folder. Never edit a folder: a failure means that an upgrade would
break someone. To add a release, run this from its commit, and commit the new folder:

    python -m tests.compatibility.record .

The argument may be a checkout of any other release that runs in this environment. If a release
adds a stored format, record a sample of it in `record.py`, and add a test that opens it.
"""
