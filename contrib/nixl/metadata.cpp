/* The wire format of connection info and public data. metadata.h says what they are for. */
#include "metadata.h"

#include "error.h"

#include <algorithm>
#include <string_view>
#include <xxhash.h>

namespace mcax_nixl
{

/*
 * Connection info is this mark, a version byte, the address, a space, the sample key and a checksum. When mcax stands
 * in for the backend UCX, a peer's real UCX backend may be handed the blob. UCX reads the mark as an address with no
 * transports and returns an error, where other bytes make it abort.
 */
constexpr std::string_view mark("\0mcaxnixl\xff", 10);
/* Covers both blobs and the messages of notifications.cpp. */
constexpr char wire_version = 1;

constexpr size_t checksum_size = 4;

static std::string checksum(const std::string &text)
{
    XXH32_canonical_t sum;
    XXH32_canonicalFromHash(&sum, XXH32(text.data(), text.size(), 0));
    return {std::begin(sum.digest), std::end(sum.digest)};
}

ConnectionInfo ConnectionInfo::of(mcax_t *mcax)
{
    mcax_region_t *sample;
    require(mcax_register(mcax, nullptr, 0, MCAX_READ, &sample));
    ConnectionInfo info = {mcax_address(mcax), mcax_region_key(sample)};
    require(mcax_deregister(sample, MCAX_FOREVER));
    return info;
}

std::string ConnectionInfo::format() const
{
    const std::string text = address + " " + sample_key;
    return std::string(mark) + wire_version + text + checksum(text);
}

ConnectionInfo ConnectionInfo::parse(const std::string &blob)
{
    const size_t start = mark.size() + sizeof wire_version;
    if (blob.size() < start + checksum_size || blob.compare(0, mark.size(), mark) != 0)
        throw Error(Status::mismatch, "its connection info is not from mcax, so it probably runs NIXL's real UCX "
                                      "backend; start both sides with `mcax nixl`");
    if (blob[mark.size()] != wire_version)
        throw Error(Status::mismatch, "its plugin has wire version " + std::to_string(uint8_t(blob[mark.size()])) +
                                          ", and this one has " + std::to_string(wire_version) +
                                          "; run the same release of mcax on both sides");

    const std::string text = blob.substr(start, blob.size() - start - checksum_size);
    const size_t space = text.find(' ');
    if (space == std::string::npos || blob.substr(start + text.size()) != checksum(text))
        throw Error(Status::invalid, "its connection info is damaged; pass on its metadata whole and unchanged");
    return {text.substr(0, space), text.substr(space + 1)};
}

/*
 * Public data is a checksum, followed by runs that rebuild the key from its start. A run is a byte that says how many
 * bytes to take from the same place in the sample, a byte that says how many new bytes follow, and those.
 */
constexpr size_t run_header_size = 2, longest_run = UINT8_MAX;

static std::string region_checksum(const std::string &key, uintptr_t address, size_t size)
{
    return checksum(key + " " + std::to_string(address) + " " + std::to_string(size));
}

std::string ConnectionInfo::pack_key(const std::string &key, uintptr_t address, size_t size) const
{
    auto equal_bytes_at = [&](size_t at) {
        size_t end = at;
        while (end < std::min(key.size(), sample_key.size()) && key[end] == sample_key[end])
            end++;
        return std::min(end - at, longest_run);
    };

    std::string data = region_checksum(key, address, size);
    for (size_t at = 0; at < key.size();) {
        const size_t kept = equal_bytes_at(at);
        size_t fresh = 0;
        at += kept;
        while (at + fresh < key.size() && fresh < longest_run && equal_bytes_at(at + fresh) <= run_header_size)
            fresh++;
        data.append({char(kept), char(fresh)}).append(key, at, fresh);
        at += fresh;
    }
    return data;
}

std::string ConnectionInfo::unpack_key(const Registration &memory) const
{
    const std::string &data = memory.public_data;
    std::string key;
    for (size_t at = checksum_size; at + run_header_size <= data.size();) {
        const size_t kept = uint8_t(data[at]), fresh = uint8_t(data[at + 1]);
        key.append(sample_key, std::min(key.size(), sample_key.size()), kept).append(data, at + run_header_size, fresh);
        at += run_header_size + fresh;
    }
    if (data.compare(0, checksum_size, region_checksum(key, memory.address, memory.size)) != 0)
        throw Error(Status::invalid,
                    "a region's key is damaged, or is from another process than the agent's connection info; pass on "
                    "metadata whole and unchanged, and remove an agent that has restarted before adding it again");
    return key;
}

} // namespace mcax_nixl
