-- Publishes the models that an `up` loads on demand, for the next `seconds`. Returns the models that
-- requests wait for at a gateway; those that have queued jobs; and {requests held, requests ended}
-- for each of `workers`.
call('HSET', KEY.listings, args.host, (now + args.seconds) .. ' ' .. args.listing)
call('EXPIRE', KEY.listings, OPEN_SECONDS + args.seconds)
local listings = call('HGETALL', KEY.listings)
for i = 1, #listings, 2 do
  local deadline = tonumber(string.match(listings[i + 1], '^%S+'))
  if args.seconds == 0 and listings[i] == args.host or deadline < now - 1 then
    call('HDEL', KEY.listings, listings[i])
  end
end

-- With its card, a gateway can queue requests for a model that is not loaded.
for _, card_id in ipairs(args.cards) do call('EXPIRE', key('card', card_id), OPEN_SECONDS) end

-- Whether our worker of a model serves another queue than this one, which no worker serves.
local function is_replaced(model, queue)
  if next(workers_of(main_queue(queue))) then return false end
  for _, worker in ipairs(args.workers) do
    local report = call('HGET', key('report', worker), 'report')
    if report and cjson.decode(report).model == model then return true end
  end
end

local function finish_queued(queue_key, ending)
  for _, id in ipairs(call('LRANGE', queue_key, 0, -1)) do
    local request = load(id)
    if request.state == 'queued' then finish(request, ending, 'error') end
  end
end

local queued, ours = {}, rq_key('queue', QUEUE_PREFIX)
for _, queue_key in ipairs(call('SMEMBERS', RQ_KEY.queues)) do
  local newest = string.sub(queue_key, 1, #ours) == ours and call('LINDEX', queue_key, -1)
  local model = newest and call('HGET', key('request', newest), 'model')
  local ending = model and args.endings[model]
  if ending and not next(workers_of(name_in('queue', queue_key))) then
    finish_queued(queue_key, ending)
  elseif model and is_replaced(model, name_in('queue', queue_key)) then
    finish_queued(queue_key, ENDING.replaced)
  elseif model then
    queued[#queued + 1] = model
    if args.coming[model] then -- so its jobs wait, as they do for any worker that is loading
      call('ZADD', KEY.loading, 'GT', now + args.seconds, model)
      call('EXPIRE', KEY.loading, OPEN_SECONDS)
    end
  end
end

local activity = {}
for i, worker in ipairs(args.workers) do
  local ended = call('HMGET', rq_key('worker', worker), 'successful_job_count', 'failed_job_count')
  activity[i] = {call('SCARD', rq_key('worker_executions', worker)), number(ended[1]) + number(ended[2])}
end
return {call('ZRANGEBYSCORE', KEY.wanted, now, '+inf'), queued, activity}
