// A command's arguments and its answer.
#pragma once

#include <map>
#include <sstream>
#include <string>

#include "status.cuh"

using Args = std::istringstream;
using Reply = std::map<std::string, double>;

template <typename T>
T next(Args& args) {
  T value;
  if (!(args >> value)) die(args.str().c_str(), "an argument is missing or malformed");
  return value;
}
