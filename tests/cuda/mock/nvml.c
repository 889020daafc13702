/* The driver's libnvidia-ml.so.1, to which UCX's CUDA module is linked. UCX does without whatever else is missing. */
const char *nvmlErrorString(int error);

const char *nvmlErrorString(int error)
{
    (void)error;
    return "the mock has no NVML";
}
