-- Renews a gateway's lease, and checks those of its requests that have had no event lately: it
-- keeps them from expiring, and hands over or ends those that would otherwise hang.
-- Each of `cursors` is {id, reader, the last event that it has}. Returns whether the gateway's
-- subscription is in place, and for each request {state or '', its last event, the events missed}.
local is_served = {} -- by queue

local function has_been_unserved_too_long(request)
  if is_served[request.queue] == nil then
    is_served[request.queue] = next(workers_of(request.queue)) ~= nil
      or number(call('ZSCORE', KEY.loading, request.model)) > now
  end
  if is_served[request.queue] then
    if request.unserved_at then call('HDEL', key('request', request.id), 'unserved_at') end
    return false
  end
  if not request.unserved_at then save(request, {unserved_at = now}) end
  return now - request.unserved_at > args.patience
end

-- A request is found by its first job's record, which must last until all its jobs have ended.
local function keep_first_job(request)
  local record = key('request', request.part_of)
  if call('PTTL', record) < 1000 * OPEN_SECONDS then call('EXPIRE', record, OPEN_SECONDS) end
end

local function check(request)
  if request.part_of then keep_first_job(request) end
  if request.state == 'running' then return is_orphaned(request) and hand_over(request, true) end
  renew_expiry(request)
  if request.state == 'preparing' then return end
  if call('HGET', rq_key('job', request.id), 'status') ~= 'queued' then
    give_up(request, 'request_lost') -- deleted or cancelled through RQ
  elseif has_been_unserved_too_long(request) then
    local cause = request.failovers and 'worker_lost' or 'no_worker'
    local needs = string.match(request.queue, '%+(.+)')
    give_up(request, needs and cause .. '_with' or cause, needs)
  elseif request.longest_wait and now - request.queued_at > tonumber(request.longest_wait) then
    give_up(request, 'queue_timeout')
  end
end

renew_gateway(args.gateway)
local results = {}
for i, cursor in ipairs(args.cursors) do
  local request, reader, count = load(cursor[1]), cursor[2], cursor[3]
  if is_open(request) then
    add_reader(request, reader)
    check(request)
  end
  local last = number(request.last_event)
  results[i] = {request.state or '', last, last > count and events_after(request.id, count) or {}}
end
end_unread_requests()
return {has_subscriber(key('to_gateway', args.gateway)), results}
