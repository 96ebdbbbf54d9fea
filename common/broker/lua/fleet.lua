-- Returns the workers' reports; {model, length, longest wait} for each queue that has jobs; the
-- models being loaded; with `metrics`, the API keys' token counts and the drafters' reports; the
-- recent faults of workers; and the listings of models that are loaded on demand.
-- With `metrics`, each choice that a gateway holds until its model loads counts as a queue of one.
local queues, ours = {}, rq_key('queue', QUEUE_PREFIX)
for _, queue_key in ipairs(call('SMEMBERS', RQ_KEY.queues)) do
  local newest = string.sub(queue_key, 1, #ours) == ours and call('LINDEX', queue_key, -1)
  local model = newest and load(newest).model
  if model then
    -- The list is in order of turns, so the oldest job may be anywhere in it.
    local oldest = now
    for _, id in ipairs(call('LRANGE', queue_key, 0, args.metrics and -1 or 0)) do
      oldest = math.min(oldest, tonumber(call('HGET', key('request', id), 'queued_at')) or now)
    end
    table.insert(queues, {model, call('LLEN', queue_key), seconds_since(oldest)})
  end
end
local loading = call('ZRANGEBYSCORE', KEY.loading, now, '+inf')

local awaited = {}
if args.metrics then
  for _, model in ipairs(loading) do awaited[model] = true end
  for _, model in ipairs(call('ZRANGEBYSCORE', KEY.wanted, now, '+inf')) do awaited[model] = true end
end
for _, gateway in ipairs(next(awaited) and call('ZRANGEBYSCORE', KEY.gateways, now, '+inf') or {}) do
  for _, reading in ipairs(call('SMEMBERS', key('reading', gateway))) do
    local record = key('request', string.match(reading, '^%S+'))
    local state, model, since = unpack(call('HMGET', record, 'state', 'model', 'reserved_at'))
    if state == 'preparing' and awaited[model] then
      table.insert(queues, {model, 1, seconds_since(since)})
    end
  end
end

local drafters = {}
for _, name in ipairs(args.metrics and call('ZRANGEBYSCORE', KEY.drafters, now, '+inf') or {}) do
  drafters[#drafters + 1] = call('GET', key('drafter', name)) or nil
end
local usage = args.metrics and call('HGETALL', KEY.usage) or {}
local faults = call('ZRANGEBYSCORE', KEY.faults, now, '+inf')
local listings, by_host = {}, call('HGETALL', KEY.listings)
for i = 2, #by_host, 2 do
  local deadline, listing = string.match(by_host[i], '^(%S+) (.*)$')
  if tonumber(deadline) > now then listings[#listings + 1] = listing end
end
return {worker_reports(args.metrics), queues, loading, usage, drafters, faults, listings}
