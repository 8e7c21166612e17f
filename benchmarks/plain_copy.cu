// Copies files through the GPU and back on 16 threads, and commits each as Tilewright does. It has no checksums and no
// ledger, and computes nothing. See ceilings.py.
//
// usage: plain_copy FOLDER COUNT BYTES. It copies FOLDER/in/0 and so on to FOLDER/out, and prints the seconds.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

constexpr int THREADS = 16;

void require(bool holds, const char* what) {
    if (!holds) perror(what), exit(1);
}

void commit(const std::string& folder, const std::string& name, const char* data, long size) {
    const std::string staged = folder + "staged";
    const int file = open(staged.c_str(), O_WRONLY | O_CREAT, 0666);
    require(file >= 0 && write(file, data, size) == size && !fsync(file) && !close(file), "write");
    require(!rename(staged.c_str(), (folder + name).c_str()), "rename");
    const int parent = open(folder.c_str(), O_RDONLY);
    require(parent >= 0 && !fsync(parent) && !close(parent), "sync");
}

int main(int, char** arguments) {
    const std::string root = arguments[1];
    const long count = atol(arguments[2]), size = atol(arguments[3]);
    char *pinned, *on_gpu;
    require(!cudaMallocHost(&pinned, size * THREADS) && !cudaMalloc(&on_gpu, size * THREADS), "allocate");
    std::atomic<long> next = 0;

    const auto work = [&](int thread) {
        char *buffer = pinned + size * thread, *there = on_gpu + size * thread;
        const std::string folder = root + "/out/" + std::to_string(thread) + "/";
        cudaStream_t stream;
        require(!mkdir(folder.c_str(), 0777) && !cudaStreamCreate(&stream), "start");
        for (long number; (number = next++) < count;) {
            const std::string name = std::to_string(number);
            const int file = open((root + "/in/" + name).c_str(), O_RDONLY);
            require(read(file, buffer, size) == size && !close(file), "read");
            cudaMemcpyAsync(there, buffer, size, cudaMemcpyDefault, stream);
            cudaMemcpyAsync(buffer, there, size, cudaMemcpyDefault, stream);
            require(!cudaStreamSynchronize(stream), "copy");
            commit(folder, name, buffer, size);
        }
    };
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int thread = 0; thread < THREADS; thread++) threads.emplace_back(work, thread);
    for (std::thread& thread : threads) thread.join();
    printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
}
