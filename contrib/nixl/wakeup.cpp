/* The progress thread's sleep, on an eventfd of its own and optionally on mcax's descriptor. */
#include "wakeup.h"

#include <algorithm>
#include <mcax/component.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <system_error>
#include <unistd.h>

namespace mcax_nixl
{

Wakeup::Wakeup() : fd(MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)))
{
    if (fd < 0)
        throw std::system_error(errno, std::generic_category(), "cannot create an eventfd for the progress thread");
}

Wakeup::~Wakeup()
{
    close(fd);
}

/* The write is outside the mutex, which the woken thread takes first. If it comes late, it ends the next sleep early.
 */
void Wakeup::wake(Reason reason)
{
    std::unique_lock lock(mutex);
    pending = std::max(pending, reason);
    if (awaited == Reason::none || reason < awaited)
        return;
    awaited = Reason::none;
    lock.unlock();
    eventfd_write(fd, 1);
}

void Wakeup::begin_round()
{
    std::lock_guard lock(mutex);
    pending = awaited = Reason::none;
}

bool Wakeup::sleep(Reason weakest, Clock::time_point deadline, int event_fd)
{
    {
        std::lock_guard lock(mutex);
        if (pending >= weakest)
            return false;
        awaited = weakest;
    }

    const std::chrono::nanoseconds left = std::max(deadline - Clock::now(), Clock::duration::zero());
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(left);
    const timespec timeout = {seconds.count(), (left - seconds).count()};
    pollfd fds[] = {{fd, POLLIN, 0}, {event_fd, POLLIN, 0}};
    ppoll(fds, std::size(fds), deadline == never ? nullptr : &timeout, nullptr);
    eventfd_t count;
    if (fds[0].revents)
        eventfd_read(fd, &count);
    return fds[1].revents != 0;
}

} // namespace mcax_nixl
