"""`paceline up` with several models, each of whose workers runs only while it is needed.

`sources` and `folder` say which models there are, `sizing` and `shares` what memory each takes,
and `policy` which are loaded. `roster` holds the models, `model` runs each one's processes, and
`swapper` joins them to Redis.
"""
