-- Stores a remote drafter's report, ARGV[2], for `lease` seconds, and sends it to all workers.
-- Returns whether its subscription is in place, the names of the live workers, and for each of
-- their model cards, its id and whether any of them takes remote drafts.
call('ZREMRANGEBYSCORE', KEY.drafters, 0, now)
if args.lease > 0 then
  call('SET', key('drafter', args.name), ARGV[2], 'PX', math.ceil(args.lease * 1000))
  call('ZADD', KEY.drafters, now + args.lease, args.name)
  call('EXPIRE', KEY.drafters, math.ceil(args.lease))
else
  call('DEL', key('drafter', args.name))
  call('ZREM', KEY.drafters, args.name)
end
call('PUBLISH', key('drafter_news', args.database), ARGV[2])

local workers, takes_drafts, cards = {}, {}, {}
for _, worker_key in ipairs(call('SMEMBERS', RQ_KEY.workers)) do
  local report = call('HGET', key('report', name_in('worker', worker_key)), 'report')
  report = report and cjson.decode(report)
  if report and report.version == PROTOCOL_VERSION then
    table.insert(workers, report.name)
    takes_drafts[report.card_id] = takes_drafts[report.card_id] or report.takes_drafts or false
  end
end
for id, is_taker in pairs(takes_drafts) do table.insert(cards, {id, is_taker and 1 or 0}) end
return {is_heard(key('letters', args.name)) and 1 or 0, workers, cards}
