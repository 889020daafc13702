/* Prepares, advances and stops transfer requests. requests.h describes their stages. */
#include "requests.h"

#include <algorithm>
#include <cstring>

namespace mcax_nixl
{

/* Starting takes about 10 ns for each descriptor, so past this it is quicker to wake the progress thread. */
constexpr size_t longest_started_inline = 4096;

/* ---- Preparing ---- */

Request::Request(Requests &requests, Direction direction, const DescriptorList &local, const DescriptorList &remote,
                 std::shared_ptr<Peer> peer)
    : peer(std::move(peer)), is_long(local.descriptors.size() > longest_started_inline), requests(requests),
      direction(direction), moving(requests.context)
{
    if (local.descriptors.size() != remote.descriptors.size())
        throw Error(Status::invalid, "the local and the remote list have different lengths");
    sort_into_batches(local, remote);
    for (const Batch &batch : batches)
        batch.remote->start_attaching();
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

/* NIXL names memory by absolute addresses, and mcax by offsets into a region. */
void Request::Batch::add(const Descriptor *near, const Descriptor *far, size_t count)
{
    const Range near_range = local->range, far_range = remote->range;
    spans.resize(spans.size() + count);
    mcax_span_t *span = &spans[spans.size() - count];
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
    notification = payload ? std::optional(*payload) : std::nullopt;
    {
        /* Before start_moving reads is_deregistered: a deregistration either finds the request, or is seen by it. */
        std::lock_guard listing(requests.mutex);
        post_number = ++requests.posts;
        requests.unfinished.emplace(post_number, shared_from_this());
    }
    stage = Stage::starting;
    status = Status::in_progress;
    was_checked = !is_long;
    if (!is_long)
        step();
    return status;
}

/* Another thread holds the mutex only while it drives or stops this request, and it publishes the result. */
Status Request::check()
{
    if (status == Status::in_progress)
        requests.context.wakeup.record_call();
    was_checked.store(true, std::memory_order_relaxed);
    if (std::unique_lock lock{mutex, std::try_to_lock})
        step();
    return status;
}

/* No error leaves the moving stage while mcax can touch a buffer: the completion reports only once all has ended. */
void Request::step()
{
    try {
        if (stage == Stage::starting && is_attached())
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

/*
 * Also requires the connection, which sends the hello. With that, the target can name this agent if a deregistration
 * has to wait for it.
 */
bool Request::is_attached()
{
    return peer->is_connected() && std::all_of(batches.begin(), batches.end(), [](Batch &batch) {
               return batch.attached || (batch.attached = batch.remote->attached());
           });
}

void Request::start_moving()
{
    for (const Batch &batch : batches)
        if (batch.local->is_deregistered)
            throw Error(Status::not_found, "the local memory has been deregistered");

    stage = Stage::moving;
    for (const Batch &batch : batches) {
        void *base = reinterpret_cast<void *>(batch.local->range.address);
        const mcax_status_t started =
            direction == Direction::read
                ? mcax_getv(batch.attached, base, batch.spans.data(), batch.spans.size(), moving)
                : mcax_putv(batch.attached, base, batch.spans.data(), batch.spans.size(), moving);
        if (started != MCAX_OK) /* which has failed the completion too */
            break;
    }
}

void Request::finish_moving()
{
    Counters &counters = requests.context.counters;
    for (auto batch = batches.begin(); batch != batches.end();) {
        const char *path = mcax_remote_path(batch->attached);
        uint64_t bytes = 0;
        do
            bytes += batch->bytes;
        while (++batch != batches.end() && strcmp(mcax_remote_path(batch->attached), path) == 0);
        (direction == Direction::read ? counters.bytes_read : counters.bytes_written) += bytes;
        counters.bytes_by(path) += bytes;
        peer->log_path(path);
    }
    requests.context.wakeup.record_change();

    if (!notification) {
        finish(Status::success);
        return;
    }
    notification_number = peer->notify(*notification);
    stage = Stage::notifying;
}

void Request::finish(Status result)
{
    Counters &counters = requests.context.counters;
    ++(result == Status::success     ? counters.transfers
       : result == Status::cancelled ? counters.transfers_cancelled
                                     : counters.transfers_failed);
    requests.context.wakeup.record_change();
    stage = Stage::idle;
    notification.reset();
    status = result;
    std::lock_guard listing(requests.mutex);
    requests.unfinished.erase(post_number); /* the caller holds another reference */
}

/* ---- Stopping ---- */

/* Returns once no byte moves. mcax cancels only what has not begun to move, so this waits for the rest. */
void Request::quiesce(const char *waiter)
{
    if (stage == Stage::starting)
        finish(Status::cancelled);
    if (stage != Stage::moving)
        return;

    mcax_cancel(moving);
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
    notification.reset();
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

/* ---- All unfinished requests ---- */

/*
 * mcax moves the bytes with no further call, so only a late start or a notification needs the plugin's progress thread.
 * The thread never waits for the mutex, which `quiesce` holds for as long as a peer is stopped. The holder may have
 * looked at the request before the event that woke the thread, so a skipped request needs another round.
 */
void Request::advance(bool skip_if_checked, Needs &needs)
{
    const bool is_checked = was_checked.exchange(false, std::memory_order_relaxed);
    std::unique_lock lock(mutex, std::defer_lock);
    if ((is_checked && skip_if_checked) || !lock.try_lock()) {
        needs.retry = true;
        return;
    }
    if (stage == Stage::starting || notification)
        step();
    needs.event |= stage == Stage::starting || notification;
}

std::vector<std::shared_ptr<Request>> Requests::snapshot()
{
    std::lock_guard lock(mutex);
    std::vector<std::shared_ptr<Request>> all;
    all.reserve(unfinished.size());
    for (const auto &[number, request] : unfinished)
        all.push_back(request);
    return all;
}

Needs Requests::advance(bool skip_checked)
{
    Needs needs;
    for (const auto &request : snapshot())
        request->advance(skip_checked, needs);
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
