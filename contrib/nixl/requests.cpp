/* Prepares, advances and stops transfer requests. requests.h describes their stages. */
#include "requests.h"

#include <algorithm>
#include <cstring>

namespace mcax_nixl
{

/* Starting takes about 10 ns for each descriptor, so past this it is quicker to wake the progress thread. */
constexpr size_t longest_started_inline = 4096;

/*
 * mcax copies one operation on one thread at a time. So a large request between host buffers is cut into shares, each
 * an operation of its own, and the thread that checks it copies beside mcax's progress thread. A request with GPU
 * memory stays whole, since each operation would be a kernel launch.
 */
constexpr uint64_t most_shares = 4, least_share_bytes = 1 << 20;

/* ---- Preparing ---- */

Request::Request(Requests &requests, Direction direction, const DescriptorList &local, const DescriptorList &remote,
                 std::shared_ptr<Peer> peer)
    : peer(std::move(peer)), is_long(local.descriptors.size() > longest_started_inline), requests(requests),
      direction(direction), moving(requests.context)
{
    if (local.descriptors.size() != remote.descriptors.size())
        throw Error(Status::invalid, "the local and the remote list have different lengths");
    sort_into_batches(local, remote);

    uint64_t bytes = 0;
    for (const Batch &batch : batches)
        bytes += batch.bytes;
    const bool is_on_host = local.kind == MemoryKind::dram && remote.kind == MemoryKind::dram;
    const uint64_t shares = is_on_host ? std::clamp<uint64_t>(bytes / least_share_bytes, 1, most_shares) : 1;
    spans_per_share = (local.descriptors.size() + shares - 1) / shares;
    if (!is_on_host)
        share_equal_spans();
}

/* Lists have up to millions of descriptors, mostly in long runs for one pair of regions, so look up once for a run. */
void Request::sort_into_batches(const DescriptorList &local, const DescriptorList &remote)
{
    std::map<std::pair<RegionId, RegionId>, size_t> places;
    const Descriptor *near = local.descriptors.data(), *far = remote.descriptors.data();
    for (size_t left = local.descriptors.size(); left > 0;) {
        const std::pair ids(near->region, far->region);
        size_t run = 1;
        while (run < left && near[run].region == ids.first && far[run].region == ids.second)
            run++;
        const auto [place, is_new] = places.try_emplace(ids, batches.size());
        if (is_new)
            batches.push_back({requests.regions.local(ids.first), requests.regions.remote(ids.second)});
        batches[place->second].add(near, far, run);
        near += run;
        far += run;
        left -= run;
    }
}

/*
 * A KV cache has the same blocks in each layer's tensor. mcax recognises batches that point to one array of spans, and
 * then gives the GPU that array once, instead of a copy for each tensor.
 */
void Request::share_equal_spans()
{
    for (size_t i = 1; i < batches.size(); i++) {
        const Spans &before = *batches[i - 1].spans, &own = *batches[i].spans;
        if (own.size() == before.size() && memcmp(own.data(), before.data(), own.size() * sizeof own[0]) == 0)
            batches[i].spans = batches[i - 1].spans;
    }
}

/* NIXL names memory by absolute addresses, and mcax by offsets into a region. */
void Request::Batch::add(const Descriptor *near, const Descriptor *far, size_t count)
{
    const Range near_range = local->range, far_range = remote->range;
    spans->resize(spans->size() + count);
    mcax_span_t *span = spans->data() + spans->size() - count;
    uint64_t added = 0;
    for (size_t i = 0; i < count; i++) {
        if (near[i].size != far[i].size || !near_range.contains(near[i]) || !far_range.contains(far[i]))
            throw Error(Status::invalid, "a descriptor reaches outside its registration, or has two different sizes");
        span[i] = {near[i].address - near_range.address, far[i].address - far_range.address, near[i].size};
        added += near[i].size;
    }
    bytes += added;
}

/* ---- The stages ---- */

Status Request::post(const std::string *payload)
{
    std::lock_guard lock(mutex);
    if (stage != Stage::idle)
        throw Error(Status::not_allowed, "the request is still in progress");
    if (status != Status::success)
        return status;

    peer->dial();
    std::optional<std::string> copy = payload ? std::optional(*payload) : std::nullopt;
    {
        /* Before start_moving reads is_deregistered: a deregistration either finds the request, or is seen by it. */
        std::lock_guard listing(requests.mutex);
        if (is_long)
            requests.due.push_back(this);
        requests.unfinished.emplace(this, shared_from_this());
    }
    notification = std::move(copy);
    requests.owed_notifications += notification.has_value();
    stage = Stage::starting;
    status = Status::in_progress;
    if (!is_long)
        step();
    if (notification && !is_long)
        watch_moving();
    return status;
}

/* Another thread holds the mutex only while it drives or stops this request, and it publishes the result. */
Status Request::check()
{
    if (status == Status::in_progress)
        requests.context.wakeup.record_call();
    if (std::unique_lock lock{mutex, std::try_to_lock})
        step();
    return status;
}

/* No error leaves the moving stage while mcax can touch a buffer: the completion reports only once all has ended. */
void Request::step()
{
    try {
        if (stage == Stage::starting)
            start_moving();
        if (stage == Stage::moving && moving.has_finished())
            finish_moving();
        if (stage == Stage::notifying && peer->has_sent(notification_number))
            finish(Status::success);
    } catch (const std::exception &error) {
        const auto *known = dynamic_cast<const Error *>(&error);
        log_failure(direction == Direction::read ? "cannot read from" : "cannot write to", &peer->name, error.what());
        finish(known ? known->status : Status::backend);
    }
}

void Request::start_moving()
{
    for (Batch &batch : batches) {
        if (batch.local->is_deregistered)
            throw Error(Status::not_found, "the local memory has been deregistered");
        if (!batch.attached)
            batch.attached = batch.remote->attach(requests.context.mcax);
    }
    if (batches.size() == 1 && batches[0].spans->size() == 1)
        start_block();
    else
        start_shares();
}

/* A plain get or put starts sooner than a batch. A refusal fails the completion too. */
void Request::start_block()
{
    const Batch &batch = batches[0];
    const mcax_span_t span = batch.spans->front();
    void *data = reinterpret_cast<void *>(batch.local->range.address + span.local);
    stage = Stage::moving;
    if (direction == Direction::read)
        mcax_get(batch.attached.get(), span.remote, data, span.size, moving);
    else
        mcax_put(batch.attached.get(), span.remote, data, span.size, moving);
}

void Request::start_shares()
{
    std::vector<mcax_batch_t> share;
    share.reserve(batches.size());

    /* From here on nothing throws. A share that mcax refuses fails the completion, once the earlier ones have ended. */
    stage = Stage::moving;
    const auto move = direction == Direction::read ? mcax_read : mcax_write;
    size_t room = spans_per_share;
    for (const Batch &batch : batches)
        for (size_t first = 0, count; first < batch.spans->size(); first += count) {
            count = std::min(room, batch.spans->size() - first);
            share.push_back(
                {batch.local->region, batch.attached.get(), batch.spans->data() + first, count, nullptr, 0});
            room -= count;
            if (room > 0)
                continue;
            if (move(share.data(), share.size(), moving) != MCAX_OK)
                return;
            share.clear();
            room = spans_per_share;
        }
    if (!share.empty())
        move(share.data(), share.size(), moving);
}

/*
 * Brings the progress thread here once the bytes are in place, or at once if they are. mcax refuses the watch while an
 * earlier post's cookie is queued, but that cookie brings the thread here too, which then watches again.
 */
void Request::watch_moving()
{
    mcax_queue_watch(requests.moved, moving, this);
}

void Request::finish_moving()
{
    Counters &counters = requests.context.counters;
    for (const Batch &batch : batches)
        batch.remote->keep_attached(batch.attached);
    for (auto batch = batches.begin(); batch != batches.end();) {
        const char *path = mcax_remote_path(batch->attached.get());
        uint64_t bytes = 0;
        do
            bytes += batch->bytes;
        while (++batch != batches.end() && strcmp(mcax_remote_path(batch->attached.get()), path) == 0);
        (direction == Direction::read ? counters.bytes_read : counters.bytes_written) += bytes;
        counters.bytes_by(path) += bytes;
        peer->record_path(path);
    }
    requests.context.wakeup.record_change();

    if (!notification) {
        finish(Status::success);
        return;
    }
    notification_number = peer->notify(*notification);
    stage = Stage::notifying;
}

void Request::drop_notification()
{
    requests.owed_notifications -= notification.has_value();
    notification.reset();
}

void Request::finish(Status result)
{
    Counters &counters = requests.context.counters;
    ++(result == Status::success     ? counters.transfers
       : result == Status::cancelled ? counters.transfers_cancelled
                                     : counters.transfers_failed);
    requests.context.wakeup.record_change();
    stage = Stage::idle;
    drop_notification();
    if (result != Status::success)
        for (Batch &batch : batches)
            batch.attached.reset();
    status = result;
    std::lock_guard listing(requests.mutex);
    requests.unfinished.erase(this); /* the caller holds another reference */
}

/* ---- Stopping ---- */

/*
 * Returns once no byte moves. A read is aborted, which needs nothing of the peer. An aborted write could still land
 * later, in pages that its target has reused by then. So a write that has begun to move is left to finish.
 */
void Request::quiesce(const char *waiter)
{
    if (stage == Stage::starting)
        finish(Status::cancelled);
    if (stage != Stage::moving)
        return;

    (direction == Direction::read ? mcax_abort : mcax_cancel)(moving);
    mcax_status_t result = mcax_wait(moving, peer_wait_ms);
    if (result == MCAX_TIMEOUT) {
        log_failure(waiter, &peer->name, "it has not finished its part of the transfer; is it stopped?");
        result = mcax_wait(moving, MCAX_FOREVER);
    }
    try {
        if (result == MCAX_OK)
            finish_moving();
        else
            finish(Status::cancelled);
    } catch (const std::exception &error) {
        log_failure("cannot notify", &peer->name, error.what());
        finish(Status::backend);
    }
}

void Request::abort()
{
    std::lock_guard lock(mutex);
    drop_notification();
    quiesce("releasing a request has waited 5 s for");
    if (stage == Stage::notifying) /* the send queue sends it regardless */
        finish(Status::success);
}

void Request::stop_moving()
{
    std::lock_guard lock(mutex);
    const bool was_unfinished = status == Status::in_progress;
    quiesce("deregistering memory has waited 5 s for");
    if (was_unfinished && status == Status::cancelled)
        log_failure("cancelled a transfer with", &peer->name, "its local memory was deregistered before it finished");
}

bool Request::uses(const LocalRegion &region) const
{
    return std::any_of(batches.begin(), batches.end(),
                       [&](const Batch &batch) { return batch.local.get() == &region; });
}

/*
 * The progress thread never waits for the mutex, which `quiesce` holds for as long as a peer is stopped. The holder may
 * have looked at the request before the event that woke the thread, so a skipped request needs another round.
 */
bool Request::advance(Needs &needs)
{
    std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) {
        needs.retry = true;
        return true;
    }
    step();
    if (notification && stage == Stage::moving)
        watch_moving();
    return stage == Stage::notifying;
}

/* ---- All unfinished requests ---- */

Requests::Requests(Context &context, Regions &regions) : context(context), regions(regions)
{
    require(mcax_queue_create(context.mcax, &moved));
}

Requests::~Requests()
{
    mcax_queue_destroy(moved);
}

std::vector<std::shared_ptr<Request>> Requests::snapshot()
{
    std::lock_guard lock(mutex);
    std::vector<std::shared_ptr<Request>> all;
    all.reserve(unfinished.size());
    for (const auto &[cookie, request] : unfinished)
        all.push_back(request);
    return all;
}

std::vector<std::shared_ptr<Request>> Requests::take_due()
{
    Cookie cookies[64];
    size_t count;
    while (mcax_queue_take(moved, cookies, std::size(cookies), &count, 0) == MCAX_OK) {
        std::lock_guard lock(mutex);
        due.insert(due.end(), cookies, cookies + count);
        if (count < std::size(cookies))
            break;
    }

    std::vector<std::shared_ptr<Request>> found;
    std::lock_guard lock(mutex);
    for (Cookie cookie : due)
        if (const auto entry = unfinished.find(cookie); entry != unfinished.end())
            found.push_back(entry->second);
    due.clear();
    return found;
}

Needs Requests::advance()
{
    Needs needs;
    for (const auto &request : take_due())
        if (request->advance(needs)) {
            std::lock_guard lock(mutex);
            due.push_back(request.get());
        }
    needs.event = owed_notifications > 0;
    return needs;
}

void Requests::stop_users_of(const LocalRegion &region)
{
    for (const auto &request : snapshot())
        if (request->uses(region))
            request->stop_moving();
}

void Requests::abort_all()
{
    for (const auto &request : snapshot())
        request->abort();
}

} // namespace mcax_nixl
