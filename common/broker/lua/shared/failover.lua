-- Takes a request from its worker, and puts it at the front of the queue for another.
--
-- `deaths` counts the workers that died under a request, and `strikes` those since it last gained
-- a token. A suspect is kept apart from other silent requests (see claim.lua), so that further
-- strikes fall on the one that earns them. An outcast has its last tries on a worker of its own.
local SUSPECT_STRIKES, MOST_STRIKES, OUTCAST_DEATHS, MOST_DEATHS = 2, 4, 7, 10

local function is_silent(request)
  return number(request.completion_tokens) == number(request.tokens_at_claim)
end

local function is_suspect(request) return number(request.strikes) >= SUSPECT_STRIKES end
local function is_outcast(request) return number(request.deaths) >= OUTCAST_DEATHS end

local function can_fail_over(queue)
  for _, role in pairs(workers_of(queue)) do
    if not role then return false end
  end
  return true
end

local function hand_over(request, worker_died)
  local death = worker_died and 1 or 0
  local strikes = (is_silent(request) and number(request.strikes) or 0) + death
  local deaths = number(request.deaths) + death
  local has_job = call('HEXISTS', rq_key('job', request.id), 'data') == 1
  if request.cancelled or not (has_job and can_fail_over(request.queue)) then
    return give_up(request, 'worker_lost')
  elseif strikes >= MOST_STRIKES or deaths >= MOST_DEATHS then
    return give_up(request, 'deadly')
  end
  end_lease(request.id, request.worker, request.queue)
  save(request,
    {strikes = strikes, deaths = deaths, failovers = number(request.failovers) + 1, turn = 0})
  call('HSET', rq_key('job', request.id), 'status', 'queued')
  call('LPUSH', rq_key('queue', request.queue), request.id)
  open_queue(request)
end
