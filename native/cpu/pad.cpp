// Both directions write whole rows, so that threads never share one: backward gathers.
#include "cpu/streaming.h"
#include "cpu/support.h"
#include "cpu/table.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

constexpr int64_t kLongRow = 2048;

// Counts through the rows of a shape.
class RowCursor {
 public:
  RowCursor(const int64_t* shape, int axes, int64_t row) : shape_(shape), axes_(axes) {
    for (int axis = axes - 1; axis >= 0; row /= shape[axis--]) index_[axis] = row % shape[axis];
  }
  int64_t operator[](int axis) const { return index_[axis]; }
  void advance() {
    for (int axis = axes_ - 1; axis >= 0 && ++index_[axis] == shape_[axis]; --axis)
      index_[axis] = 0;
  }

 private:
  const int64_t* shape_;
  int axes_;
  int64_t index_[OPSPEC_MAX_RANK];
};

OPSPEC_INLINE int64_t source_along(const PadArgs& a, int axis, int64_t at) {
  return pad_source(a.mode, at - a.before[axis], a.plain_shape[axis]);
}

int64_t product(const int64_t* shape, int axes) {
  int64_t result = 1;
  for (int axis = 0; axis < axes; ++axis) result *= shape[axis];
  return result;
}

// A row is the last padded axis, or the last two if they are small. Each of its lines shows a run
// of plain positions, and its borders show single ones. Any other position holds the constant.
struct Row {
  struct Piece {
    int64_t at, source;
  };

  explicit Row(const PadArgs& a)
      : last(a.rank - 1),
        axes(is_small_plane(a) ? last - 1 : last),
        height(axes < last ? a.padded_shape[axes] : 1),
        plain(product(a.plain_shape + axes, a.rank - axes)),
        padded(height * a.padded_shape[last]),
        begin(min(max(a.before[last], 0), a.padded_shape[last])),
        run(max(min(a.before[last] + a.plain_shape[last], a.padded_shape[last]) - begin, 0)),
        lines(height),
        borders(padded - height * run) {
    for (const bool original : {true, false}) {
      for (int64_t line = 0; line < height; ++line) {
        const int64_t source = axes < last ? source_along(a, axes, line) : 0;
        const bool in_place = axes == last || source == line - a.before[axes];
        if (source >= 0 && in_place == original) add_line(a, line, source);
      }
      if (original) originals = line_count;
    }
  }

  static bool is_small_plane(const PadArgs& a) {
    return a.rank > 2 && a.block == 1 && product(a.padded_shape + a.rank - 2, 2) < kLongRow;
  }

  void add_line(const PadArgs& a, int64_t line, int64_t source) {
    const Piece start{line * a.padded_shape[last], source * a.plain_shape[last]};
    if (run) lines[line_count++] = {start.at + begin, start.source + begin - a.before[last]};
    for (int64_t i = 0; a.mode != PadMode::kConstant && i < a.padded_shape[last] - run; ++i) {
      const int64_t at = i < begin ? i : i + run, shown = source_along(a, last, at);
      borders[border_count++] = {start.at + at, start.source + shown};
      if (2 * shown < run) quiet.begin = max(quiet.begin, shown + 1);
      if (2 * shown >= run) quiet.end = min(quiet.end, shown);
    }
  }

  const int last, axes;
  const int64_t height, plain, padded, begin, run;
  const Buffer<Piece> lines, borders;
  int64_t line_count = 0, border_count = 0;
  int64_t originals = 0;  // The first lines, which show no plain position twice.
  Span quiet{0, run};     // A stretch of the run that no border shows.
};

// Has write(row, streams) fill rows [begin, end) of `out` in order, and return where it stopped
// reading. Long rows stream their own middles. For short ones that costs more than it saves, so
// what follows them is fetched early instead.
template <class Staged, class T, class Write>
OPSPEC_INLINE void write_rows(T* out, int64_t size, int64_t begin, int64_t end, bool large,
                              Write write) {
  constexpr bool kDirect = std::is_same_v<Staged, T>;
  const Fence fence{large && size >= kLongRow};
  const Buffer<Staged> staged(kDirect ? 0 : size);
  for (T *to = out + begin * size, *last = out + end * size; to < last; to += size) {
    const T* ahead =
        write(kDirect ? reinterpret_cast<Staged*>(to) : staged.data(), kDirect && fence.streams);
    if (!kDirect) write_out(staged.data(), size, to, fence.streams);
    for (int64_t i = 0; size < kLongRow && i < size; i += kLineBytes / sizeof(T)) {
      prefetch(ahead, i + 2 * kFetchAhead<T>);
      prefetch(to, i + size + 2 * kFetchAhead<T>);
    }
  }
}

template <class From, class To>
OPSPEC_INLINE void copy(const From* from, int64_t size, To* to, bool streams) {
  streams ? write_out(from, size, to, true) : convert(from, size, to);
}

template <class T>
void extend(const PadArgs& a) {
  const int64_t block = a.block, size = product(a.padded_shape, a.rank) * block;
  if (size == 0) return;
  const Row row(a);
  const Sum<T> value = a.value;
  const auto extend_row = [&](const RowCursor& cursor, T* y, bool streams) OPSPEC_LAMBDA {
    int64_t source = 0;
    for (int axis = 0; axis < row.axes; ++axis) {
      const int64_t i = source_along(a, axis, cursor[axis]);
      if (i < 0) {
        fill(y, row.padded * block, value);
        return static_cast<const T*>(a.plain);
      }
      source = source * a.plain_shape[axis] + i;
    }
    const T* x = static_cast<const T*>(a.plain) + source * row.plain * block;
    if (a.mode == PadMode::kConstant && row.axes < row.last) {
      fill(y, row.padded, value);
    } else if (a.mode == PadMode::kConstant) {
      fill(y, row.begin * block, value);
      fill(y + (row.begin + row.run) * block, (row.padded - row.begin - row.run) * block, value);
    }
    const int64_t run = row.run * block;
    for (const Row::Piece *line = row.lines, *end = line + row.line_count; line < end; ++line) {
      copy(x + line->source * block, run, y + line->at * block, streams);
    }
    const Row::Piece *border = row.borders, *last = border + row.border_count;
    for (; block == 1 && border < last; ++border) y[border->at] = x[border->source];
    for (; border < last; ++border)
      convert(x + border->source * block, block, y + border->at * block);
    return x + row.plain * block;
  };
  const auto extend_rows = [&](int64_t begin, int64_t end) {
    RowCursor cursor(a.padded_shape, row.axes, begin);
    write_rows<T>(static_cast<T*>(a.padded), row.padded * block, begin, end,
                  worth_streaming<T>(size), [&](T* y, bool streams) OPSPEC_LAMBDA {
                    const T* ahead = extend_row(cursor, y, streams);
                    cursor.advance();
                    return ahead;
                  });
  };
  parallel_ranges(product(a.padded_shape, row.axes), row.padded * block, extend_rows);
}

template <class T>
class Folder {
 public:
  using S = Sum<T>;

  explicit Folder(const PadArgs& a)
      : a_(a), row_(a), images_(total(a.plain_shape), total(a.padded_shape), [&](auto add) {
          for (int axis = 0, last = row_.axes; axis < last; ++axis) {
            const int64_t first = total(a.plain_shape, axis);
            for (int64_t at = 0; at < a.padded_shape[axis]; ++at) {
              const int64_t i = source_along(a, axis, at);
              if (i >= 0) add(first + i, at);
            }
          }
        }) {}

  void run() const {
    const int64_t size = row_.plain * a_.block, rows = product(a_.plain_shape, row_.axes);
    parallel_ranges(rows, size, [&](int64_t begin, int64_t end) {
      RowCursor cursor(a_.plain_shape, row_.axes, begin);
      write_rows<S>(static_cast<T*>(a_.plain), size, begin, end, worth_streaming<T>(rows * size),
                    [&](S* sums, bool streams) OPSPEC_LAMBDA {
                      bool started =
                          row_.originals * row_.run < row_.plain;  // Some positions are cropped.
                      if (started) fill(sums, size, S(0));
                      const T* ahead = add_images(cursor, 0, 0, 0, sums, started, streams);
                      if (!started) fill(sums, size, S(0));
                      cursor.advance();
                      return ahead;
                    });
    });
  }

 private:
  // The extents of the axes before `axes`, added up: they share one InverseMap.
  static int64_t total(const int64_t* shape, int axes) {
    int64_t sum = 0;
    for (int axis = 0; axis < axes; ++axis) sum += shape[axis];
    return sum;
  }
  int64_t total(const int64_t* shape) const { return total(shape, row_.axes); }

  // Adds every padded row that shows the cursor's row. Returns the end of the last.
  const T* add_images(const RowCursor& cursor, int axis, int64_t first, int64_t padded_row, S* sums,
                      bool& started, bool streams) const {
    for (; axis < row_.axes; ++axis) {
      const auto images = images_[first + cursor[axis]];
      if (images.first == images.last) return static_cast<const T*>(a_.padded);
      first += a_.plain_shape[axis];
      padded_row *= a_.padded_shape[axis];
      for (const int64_t* at = images.first; at + 1 < images.last; ++at) {
        add_images(cursor, axis + 1, first, padded_row + *at, sums, started, false);
      }
      padded_row += images.last[-1];
    }
    const int64_t block = a_.block, run = row_.run * block;
    const T* grad = static_cast<const T*>(a_.padded) + padded_row * row_.padded * block;
    const Row::Piece* line = row_.lines;
    for (const Row::Piece* end = line + (started ? 0 : row_.originals); line < end; ++line) {
      const T* from = grad + line->at * block;
      S* to = sums + line->source * block;
      if (streams && row_.quiet.begin < row_.quiet.end) {
        const int64_t first = row_.quiet.begin * block, last = row_.quiet.end * block;
        convert(from, first, to);
        write_out(from + first, last - first, to + first, true);
        convert(from + last, run - last, to + last);
      } else {
        convert(from, run, to);
      }
    }
    for (; line < row_.lines + row_.line_count; ++line) {
      accumulate(grad + line->at * block, run, sums + line->source * block);
    }
    started = true;
    const Row::Piece *border = row_.borders, *last = border + row_.border_count;
    for (; block == 1 && border < last; ++border)
      sums[border->source] += load_one(grad + border->at);
    for (; border < last; ++border)
      accumulate(grad + border->at * block, block, sums + border->source * block);
    return grad + row_.padded * block;
  }

  const PadArgs& a_;
  const Row row_;
  const InverseMap<int64_t> images_;
};

}  // namespace

void pad(const PadArgs& a, Context&) {
  with_element_type(a.dtype, [&](auto element) { extend<decltype(element)>(a); });
}

void pad_grad(const PadArgs& a, Context&) {
  if (product(a.plain_shape, a.rank) * a.block == 0) return;
  with_element_type(a.dtype, [&](auto element) { Folder<decltype(element)>(a).run(); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET
