"""Everything that knows how Paceline's data is laid out in Redis.

Each change of state is one Lua script in `lua/`, which is atomic and harmless to repeat. Gateways
call them through `gateway_side`, workers through `worker_side`, drafters through `drafter_side`,
and an `up` of several models through `up_side`.
"""
