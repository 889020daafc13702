/*
 * Transfer requests. A posted request passes through three stages, none of which waits:
 *
 *   starting    it waits for the connection, for the attachments of its remote regions, or for a thread to start it
 *   moving      mcax moves the bytes, with one vector call for each pair of a local and a remote region
 *   notifying   the bytes are in place, and the notification waits in the peer's send queue
 *
 * The program advances a request to its next stage when it checks it. If it does not, the progress thread does.
 */
#ifndef MCAX_NIXL_REQUESTS_H
#define MCAX_NIXL_REQUESTS_H

#include "regions.h"

namespace mcax_nixl
{

class Requests;

/* What unfinished requests need from the progress thread after one of its rounds. */
struct Needs {
    bool event = false; /* a round after the next event of mcax */
    bool retry = false; /* a round soon, even with no event: this one has skipped a request */
};

/* Any thread may call. */
class Request : public std::enable_shared_from_this<Request>
{
  public:
    /* Starts to attach the remote regions. */
    Request(Requests &requests, Direction direction, const DescriptorList &local, const DescriptorList &remote,
            std::shared_ptr<Peer> peer);

    /* A request that has succeeded may be posted again. One that has failed gives the same failure for ever. */
    Status post(const std::string *notification);
    Status check();
    /* Ends it without its notification, and returns once no byte moves. That waits for a peer that is stopped. */
    void abort();

    const std::shared_ptr<Peer> peer;
    /* It has so many descriptors that `post` does not start it. The progress thread or the next check does. */
    const bool is_long;

  private:
    friend class Requests;
    enum class Stage { idle, starting, moving, notifying };

    struct Batch {
        void add(const Descriptor *near, const Descriptor *far, size_t count);

        std::shared_ptr<LocalRegion> local;
        std::shared_ptr<RemoteRegion> remote;
        std::vector<mcax_span_t> spans = {};
        uint64_t bytes = 0;
        mcax_remote_t *attached = nullptr; /* null until the remote region is attached */
    };

    void sort_into_batches(const DescriptorList &local, const DescriptorList &remote);
    bool uses(const LocalRegion &region) const;
    /* As `abort`, but a transfer whose bytes have all arrived goes on to its notification. */
    void stop_moving();
    /* For the progress thread. Adds to `needs`. */
    void advance(bool skip_if_checked, Needs &needs);

    /* The caller of these holds the mutex. */
    void step();
    bool is_attached();
    void start_moving();
    void finish_moving();
    void quiesce(const char *waiter);
    void finish(Status result);

    Requests &requests;
    const Direction direction;
    std::vector<Batch> batches; /* only `attached` changes */

    std::mutex mutex;
    Stage stage = Stage::idle;
    uint64_t post_number = 0;
    Completion moving;
    std::optional<std::string> notification;
    Sequence notification_number = 0;

    /* These are used without the mutex. */
    std::atomic<Status> status{Status::success};
    std::atomic<bool> was_checked{false}; /* since the progress thread's last visit */
};

/* The requests of one engine that have been posted and have not finished. */
class Requests
{
  public:
    Requests(Context &context, Regions &regions) : context(context), regions(regions)
    {
    }

    /* Returns once no request reads or writes the region, which is marked as deregistered already. */
    void stop_users_of(const LocalRegion &region);
    void abort_all();

    /*
     * For the progress thread: advances the requests that have yet to start or to notify, without waiting. With
     * `skip_checked` it leaves out those that the program has posted or checked since the previous call.
     */
    Needs advance(bool skip_checked);

  private:
    friend class Request;
    std::vector<std::shared_ptr<Request>> snapshot();

    Context &context;
    Regions &regions;
    std::mutex mutex; /* taken after a Request's */
    uint64_t posts = 0;
    std::map<uint64_t, std::shared_ptr<Request>> unfinished; /* by the number of their post, so the oldest is first */
};

} // namespace mcax_nixl

#endif
