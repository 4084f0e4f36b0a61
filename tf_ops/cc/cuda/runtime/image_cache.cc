#include "cuda/runtime/image_cache.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace keras_opt::cuda {
namespace {

std::mutex mutex;
// Empty until Python has checked that no other user can write to the directory.
std::string& cache_directory = *new std::string;

std::string Hash(const std::string& text) { return std::to_string(std::hash<std::string>()(text)); }

// Returns the contents of the file at `path`, or an empty string. File streams are unsafe in
// TensorFlow 2.23, which exports part of its static libc++: a stream that takes its other symbols
// from the system's libc++ throws.
std::string ReadFile(const std::string& path) {
  std::string contents;
  if (std::FILE* file = std::fopen(path.c_str(), "rbe")) {
    char block[4096];
    while (const size_t size = std::fread(block, 1, sizeof(block), file)) {
      contents.append(block, size);
    }
    std::fclose(file);
  }
  return contents;
}

// Other processes see either no file or a complete one. A read-only cache is not an error.
void WriteAtomically(const std::string& path, const std::string& contents) {
  std::string temporary_path = path + ".XXXXXX";
  const int file = mkstemp(temporary_path.data());
  if (file < 0) return;
  const ssize_t size = contents.size();
  const bool is_written = write(file, contents.data(), size) == size;
  if (close(file) != 0 || !is_written || std::rename(temporary_path.c_str(), path.c_str()) != 0) {
    std::remove(temporary_path.c_str());
  }
}

}  // namespace

std::string LoadOrCompileImage(const std::string& key,
                               const std::function<std::string()>& compile) {
  std::unique_lock lock(mutex);
  if (cache_directory.empty()) return compile();
  const std::string path = cache_directory + "/" + Hash(key) + ".cuda";
  lock.unlock();
  // The first line is a checksum of the rest, because the driver does not validate an image.
  const std::string contents = ReadFile(path);
  if (const size_t line_end = contents.find('\n'); line_end != std::string::npos) {
    std::string stored = contents.substr(line_end + 1);
    if (contents.substr(0, line_end) == Hash(stored)) return stored;
  }
  const std::string image = compile();
  WriteAtomically(path, Hash(image) + "\n" + image);
  return image;
}

extern "C" __attribute__((visibility("default"))) void keras_opt_cuda_set_cache_directory(
    const char* directory) {
  std::lock_guard lock(mutex);
  cache_directory = directory;
}

}  // namespace keras_opt::cuda
