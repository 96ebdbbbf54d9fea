-- Puts all of a reserved request's choices into their RQ queue, or none of them. If a bound is in
-- the way, it returns {'queue', 'requests' or 'stored', the seconds until there may be room}.
--
-- ARGV[2] is a conversation to store, or empty. Then come, for each of `families`: the fields of
-- RQ's job record, the start of its `data`, and the rest of `data` for each choice. Last come the
-- hash and the data of each image.
local first, queue_key = load(args.families[1].ids[1]), rq_key('queue', args.queue)
if not first.state then return 0 end -- its gateway was away for so long that it counted as dead
if first.state ~= 'preparing' then return end

local lane = (first.scope or '') .. ' ' .. args.stride
local turn, ahead, behind, current_turn = find_place(args.queue, lane, args.stride)
if ahead >= args.bounds.ahead then
  local head = load(call('LINDEX', rq_key('queue', waiting_queues(args.queue)[1]), 0))
  return {'queue', tostring(seconds_since(head.queued_at) / ahead)}
end

local conversation = ARGV[2]
local kind = conversation == '' and 'requests' or 'stored'
local account = account_of(first, kind)
local wait = wait_for_room(account, args.bytes, args.bounds[kind])
if wait then return {kind, tostring(wait)} end
if kind == 'stored' then
  call('SET', key('conversation', first.id), conversation, 'PX', args.store_milliseconds)
end

local function insert(request)
  while #behind > 0 and behind[#behind].turn <= request.turn do behind[#behind] = nil end
  if #behind > 0 then
    call('LINSERT', queue_key, 'BEFORE', behind[#behind].id, request.id)
  else
    call('RPUSH', queue_key, request.id)
  end
  mark_queued(request)
end

local at = 3
for _, family in ipairs(args.families) do
  local data_at = at + family.field_items
  for index, id in ipairs(family.ids) do
    local request = id == first.id and first or load(id)
    if request.state == 'preparing' and request.cancelled then
      finish(request, ENDING.abort, 'abort')
    elseif request.state == 'preparing' then
      save(request, {queue = args.queue, model = args.model, prompt_tokens = family.prompt_tokens,
        lane = lane, turn = turn, view = id == first.id and args.view or nil,
        family = index > 1 and family.ids[1] or nil})
      call('HSET', rq_key('job', id), 'data', ARGV[data_at] .. ARGV[data_at + index],
        unpack(ARGV, at, data_at - 1))
      if args.images then
        save(request, {images = args.images.name, image_bytes = args.images.share})
        call('HINCRBY', key('images', request.images), IMAGE_USERS_FIELD, 1)
        renew_expiry(request)
      end
      insert(request)
      turn = turn + args.stride
    end
    charge(account, id)
  end
  at = data_at + #family.ids + 1
end
if args.images and call('EXISTS', key('images', args.images.name)) == 1 then
  for i = at, #ARGV, 2 do call('HSET', key('images', args.images.name), ARGV[i], ARGV[i + 1]) end
end
advance_turn(args.queue, current_turn) -- a queue that was empty has no copy of it yet
keep_account(account, first)
