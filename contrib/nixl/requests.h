/*
 * Transfer requests. A posted request passes through three stages, none of which waits:
 *
 *   starting    it has over 4,096 descriptors, so the post has left it for the next check, or the progress thread
 *   moving      mcax attaches the remote regions if need be, and moves the bytes. That is one mcax_read or mcax_write,
 *               or a few for much host memory, with a batch for each pair of a local and a remote region
 *   notifying   the bytes are in place, and the notification waits in the peer's send queue
 *
 * The program advances a request to its next stage when it checks it. If it does not, the progress thread does. A
 * completion queue tells that thread which requests have moved their bytes, so it leaves the others alone.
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
    Request(Requests &requests, Direction direction, const DescriptorList &local, const DescriptorList &remote,
            std::shared_ptr<Peer> peer);

    /* A request that has succeeded may be posted again. One that has failed gives the same failure for ever. */
    Status post(const std::string *notification);
    Status check();
    /* Ends it without its notification, and returns once no byte moves. A write waits for a peer that is stopped. */
    void abort();

    const std::shared_ptr<Peer> peer;
    /* It has so many descriptors that `post` does not start it. The progress thread or the next check does. */
    const bool is_long;

  private:
    friend class Requests;
    enum class Stage { idle, starting, moving, notifying };

    using Spans = std::vector<mcax_span_t>;

    struct Batch {
        void add(const Descriptor *near, const Descriptor *far, size_t count);

        std::shared_ptr<LocalRegion> local;
        std::shared_ptr<RemoteRegion> remote;
        std::shared_ptr<Spans> spans = std::make_shared<Spans>(); /* the batch before may have the same ones */
        uint64_t bytes = 0;
        Remote attached = nullptr; /* from the first post until a failure */
    };

    void sort_into_batches(const DescriptorList &local, const DescriptorList &remote);
    void share_equal_spans();
    bool uses(const LocalRegion &region) const;
    /* As `abort`, but a transfer whose bytes have all arrived goes on to its notification. */
    void stop_moving();
    /* For the progress thread. Adds to `needs`, and returns whether the next round has to call it again. */
    bool advance(Needs &needs);

    /* The caller of these holds the mutex. */
    void step();
    void start_moving();
    void start_block();
    void start_shares();
    void watch_moving();
    void finish_moving();
    void quiesce(const char *waiter);
    void drop_notification();
    void finish(Status result);

    Requests &requests;
    const Direction direction;
    std::vector<Batch> batches; /* only `attached` changes */
    size_t spans_per_share;     /* how many go to mcax in one call */

    std::mutex mutex;
    Stage stage = Stage::idle;
    Completion moving;
    std::optional<std::string> notification;
    Sequence notification_number = 0;
    std::atomic<Status> status{Status::success}; /* read without the mutex */
};

/* The requests of one engine that have been posted and have not finished. */
class Requests
{
  public:
    Requests(Context &context, Regions &regions);
    Requests(const Requests &) = delete;
    ~Requests();

    /* Returns once no request reads or writes the region, which is marked as deregistered already. */
    void stop_users_of(const LocalRegion &region);
    void abort_all();

    /* For the progress thread: advances the requests that can start or notify now, without waiting. */
    Needs advance();

  private:
    friend class Request;
    /*
     * A request's address. It is only ever looked up in `unfinished`, since the request may be gone by then. If another
     * has taken its address, that one is merely looked at for nothing.
     */
    using Cookie = void *;

    std::vector<std::shared_ptr<Request>> snapshot();
    std::vector<std::shared_ptr<Request>> take_due();

    Context &context;
    Regions &regions;
    mcax_queue_t *moved = nullptr;              /* watches the moving requests that have a notification */
    std::atomic<size_t> owed_notifications = 0; /* of the unfinished requests */

    std::mutex mutex; /* taken after a Request's */
    std::unordered_map<Cookie, std::shared_ptr<Request>> unfinished;
    std::vector<Cookie> due; /* for the progress thread's next round, besides those in `moved` */
};

} // namespace mcax_nixl

#endif
