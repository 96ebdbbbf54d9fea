-- Failover, and the quarantine of requests that may be what crashes their workers.
--
-- `deaths` counts the workers that died while running a request, and `strikes` those since its last
-- token. A quarantined request shares no worker with another that has yet to produce a token there,
-- so that the next crash is blamed on the right one. An isolated request always runs alone.
local QUARANTINE_STRIKES, MAX_STRIKES, ISOLATION_DEATHS, MAX_DEATHS = 2, 4, 7, 10

local function has_no_new_token(request)
  return number(request.completion_tokens) == number(request.tokens_at_claim)
end

local function is_quarantined(request) return number(request.strikes) >= QUARANTINE_STRIKES end
local function is_isolated(request) return number(request.deaths) >= ISOLATION_DEATHS end

-- False while a worker of release 0.1 serves the queue: it would start a reply again.
local function can_fail_over(queue)
  for _, role in pairs(workers_of(queue)) do
    if not role then return false end
  end
  return true
end

-- Takes a request from its worker, and puts it at the front of its queue for another.
local function hand_over(request, worker_died)
  local death = worker_died and 1 or 0
  local strikes = (has_no_new_token(request) and number(request.strikes) or 0) + death
  local deaths = number(request.deaths) + death
  local has_job = call('HEXISTS', rq_key('job', request.id), 'data') == 1
  if request.cancelled or not (has_job and can_fail_over(request.queue)) then
    return give_up(request, 'worker_lost')
  elseif strikes >= MAX_STRIKES or deaths >= MAX_DEATHS then
    return give_up(request, 'crashes_workers')
  end
  end_lease(request.id, request.worker, request.queue)
  save(request,
    {strikes = strikes, deaths = deaths, failovers = number(request.failovers) + 1, turn = 0})
  save(request, {first_queued_at = request.first_queued_at or request.queued_at,
    earlier_workers = (request.earlier_workers or '') .. ' ' .. request.worker})
  call('HSET', rq_key('job', request.id), 'status', 'queued')
  call('LPUSH', rq_key('queue', request.queue), request.id)
  mark_queued(request)
end
