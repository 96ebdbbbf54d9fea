-- Returns the report of each live worker (with its metrics if asked), and for each queue that has
-- jobs, their model, their number, and how long the oldest has waited. Then the models that
-- are being loaded, and with the metrics, the keys' token counts and the drafters' reports.
local workers, queues = {}, {}
for _, worker_key in ipairs(call('SMEMBERS', RQ_KEY.workers)) do
  local report_key = key('report', name_in('worker', worker_key))
  local report = call('HGET', report_key, 'report')
  if report then
    table.insert(workers, {report, args.metrics and call('HGET', report_key, 'metrics') or ''})
  end
end

local ours = rq_key('queue', QUEUE_PREFIX)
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
local drafters = {}
for _, name in ipairs(args.metrics and call('ZRANGEBYSCORE', KEY.drafters, now, '+inf') or {}) do
  drafters[#drafters + 1] = call('GET', key('drafter', name)) or nil
end
return {workers, queues, loading, args.metrics and call('HGETALL', KEY.usage) or {}, drafters}
