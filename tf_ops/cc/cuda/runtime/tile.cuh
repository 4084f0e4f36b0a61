// A warp holds one block of an array in its registers. Each lane has two packs of four consecutive
// elements, so a float32 block takes two coalesced 16-byte accesses for each lane.
#ifndef KERAS_OPT_CUDA_RUNTIME_TILE_CUH_
#define KERAS_OPT_CUDA_RUNTIME_TILE_CUH_

#include "cuda/runtime/threads.cuh"

#define KO_EACH(i) KO_UNROLL for (int i = 0; i < kPerLane; ++i)

namespace keras_opt::cuda {

constexpr int kPack = 4;
constexpr int kPerLane = kBlockSize / kLanes;

// The elements of a block that one lane holds.
template <class T>
struct Tile {
  T values[kPerLane];

  KO_DEVICE T& operator[](int i) { return values[i]; }
  KO_DEVICE T operator[](int i) const { return values[i]; }
};

template <DType kFrom>
KO_DEVICE Tile<Real> ToComputeType(const Tile<typename Format<kFrom>::Stored>& stored) {
  Tile<Real> tile;
  KO_EACH(i) tile[i] = Format<kFrom>::ToComputeType(stored[i]);
  return tile;
}

template <class T>
struct alignas(sizeof(T) < 4 ? kPack * sizeof(T) : 16) Pack {
  T values[kPack];
};

// Returns the index within the block of element `i` of this lane.
KO_DEVICE int GetIndexInBlock(int i) {
  return (i / kPack * kLanes + GetLane()) * kPack + i % kPack;
}

template <class... Pointers>
KO_DEVICE bool AreAligned(Pointers... arrays) {
  return (reinterpret_cast<uint64_t>(arrays) | ...) % 16 == 0;
}

// Up to kBlockSize elements of an array. Those past the end read as zero, and are not written.
// They are consecutive unless `kGathered`.
template <bool kPacked, bool kGathered = false>
struct Span {
  int64_t offset;
  int size;
  // With `kGathered`, the offset of each element of this lane, or -1. A pack uses only its first.
  int64_t gathered_offsets[kGathered ? kPerLane : 1];

  // Returns the index in the array of element `i` of this lane.
  KO_DEVICE int64_t GetOffset(int i) const {
    const int in_pack = kPacked ? i % kPack : 0;
    if constexpr (kGathered) return gathered_offsets[i - in_pack] + in_pack;
    return offset + GetIndexInBlock(i);
  }

  KO_DEVICE bool Contains(int i) const {
    const int first = kPacked ? i - i % kPack : i;
    return kGathered ? GetOffset(first) >= 0 : GetIndexInBlock(first) < size;
  }

  template <class T>
  KO_DEVICE Tile<T> Read(const void* array) const {
    const T* from = AssumeGlobal(static_cast<const T*>(array));
    Tile<T> tile;
    if constexpr (kPacked) {
      KO_UNROLL for (int i = 0; i < kPerLane; i += kPack) {
        Pack<T> pack = {};
        if (Contains(i)) pack = *reinterpret_cast<const Pack<T>*>(from + GetOffset(i));
        KO_UNROLL for (int j = 0; j < kPack; ++j) tile[i + j] = pack.values[j];
      }
    } else {
      KO_EACH(i) tile[i] = Contains(i) ? from[GetOffset(i)] : T();
    }
    return tile;
  }

  template <class T>
  KO_DEVICE void Write(const Tile<T>& tile, void* array) const {
    T* to = AssumeGlobal(static_cast<T*>(array));
    if constexpr (kPacked) {
      KO_UNROLL for (int i = 0; i < kPerLane; i += kPack) {
        const Pack<T> pack = {tile[i], tile[i + 1], tile[i + 2], tile[i + 3]};
        if (Contains(i)) StoreVectorized(pack, reinterpret_cast<Pack<T>*>(to + GetOffset(i)));
      }
    } else {
      KO_EACH(i) if (Contains(i)) to[GetOffset(i)] = tile[i];
    }
  }

  template <DType kFrom>
  KO_DEVICE Tile<Real> Load(const void* array) const {
    return ToComputeType<kFrom>(Read<typename Format<kFrom>::Stored>(array));
  }

  template <DType kTo>
  KO_DEVICE void Store(const Tile<Real>& tile, void* array) const {
    Tile<typename Format<kTo>::Stored> stored;
    KO_EACH(i) stored[i] = Format<kTo>::Round(tile[i]);
    Write(stored, array);
  }
};

// Up to kPerLane equally spaced elements of an array, which one thread reads.
struct StridedSpan {
  int64_t offset, stride;
  int64_t limit;  // Elements at or past `offset + limit` read as zero.

  KO_DEVICE bool Contains(int i) const { return i * stride < limit; }

  template <class T>
  KO_DEVICE Tile<T> Read(const void* array) const {
    const T* from = AssumeGlobal(static_cast<const T*>(array)) + offset;
    Tile<T> tile;
    KO_EACH(i) tile[i] = Contains(i) ? from[i * stride] : T();
    return tile;
  }

  template <DType kFrom>
  KO_DEVICE Tile<Real> Load(const void* array) const {
    return ToComputeType<kFrom>(Read<typename Format<kFrom>::Stored>(array));
  }
};

// Calls `visit` with a Span that uses vector accesses if possible. `aligned` says whether all
// arrays start at a 16-byte boundary.
template <class Visit>
KO_DEVICE void WithSpan(int64_t offset, int size, bool aligned, Visit visit) {
  if (aligned && (offset | size) % kPack == 0) {
    visit(Span<true>{offset, size});
  } else {
    visit(Span<false>{offset, size});
  }
}

}  // namespace keras_opt::cuda

#endif  // KERAS_OPT_CUDA_RUNTIME_TILE_CUH_
