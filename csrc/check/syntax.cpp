#include "check/syntax.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <stdexcept>

namespace torch_npu::check {
namespace {

using Kind = Syntax::Kind;
using Symbols = std::initializer_list<std::string_view>;

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }
bool is_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }

Syntax name(std::string_view text) { return {Kind::kName, std::string(text), {}}; }
Syntax call(std::string_view function, std::vector<Syntax> operands) {
  return {Kind::kCall, std::string(function), std::move(operands)};
}

// Recursive descent, with one function for each of Python's levels of precedence.
class Parser {
 public:
  explicit Parser(std::string_view text) : whole_(text), rest_(text) { advance(); }

  Syntax parse() {
    Syntax result = conditional();
    expect("");
    return result;
  }

 private:
  std::string_view advance() {
    constexpr std::array<std::string_view, 6> kPairs = {"//", "**", "==", "!=", "<=", ">="};
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    size_t length = std::min<size_t>(1, rest_.size());
    if (rest_.starts_with('"') || rest_.starts_with('\'')) {
      length = rest_.find(rest_[0], 1) + 1;
      if (length == 0) {
        fail("a closing quote");
      }
    } else if (!rest_.empty() && is_word_character(rest_[0])) {
      const auto continues_number = [&](size_t i) { return rest_[i] == '.' || rest_.substr(i - 1, 2) == "e-"; };
      while (length < rest_.size() &&
             (is_word_character(rest_[length]) || (is_digit(rest_[0]) && continues_number(length)))) {
        ++length;
      }
    } else if (std::ranges::count(kPairs, rest_.substr(0, 2)) > 0) {
      length = 2;
    }
    const std::string_view taken = token_;
    token_ = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return taken;
  }

  [[noreturn]] void fail(const std::string& expected) const {
    throw std::invalid_argument("expected " + expected + ", but got '" + std::string(token_) +
                                "' in: " + std::string(whole_));
  }

  bool at(Symbols symbols) const { return std::ranges::count(symbols, token_) > 0; }

  bool accept(std::string_view symbol) {
    const bool found = token_ == symbol;
    if (found) {
      advance();
    }
    return found;
  }

  void expect(std::string_view symbol) {
    if (!accept(symbol)) {
      fail(symbol.empty() ? "the end" : "'" + std::string(symbol) + "'");
    }
  }

  std::string word() {
    if (token_.empty() || !is_word_character(token_[0]) || is_digit(token_[0])) {
      fail("a name");
    }
    return std::string(advance());
  }

  Syntax left_to_right(Symbols symbols, Syntax (Parser::*operand)()) {
    Syntax left = (this->*operand)();
    while (at(symbols)) {
      const std::string_view symbol = advance();
      left = call(symbol, {std::move(left), (this->*operand)()});
    }
    return left;
  }

  Syntax conditional() {
    Syntax value = disjunction();
    if (!accept("if")) {
      return value;
    }
    Syntax condition = disjunction();
    expect("else");
    return call("if", {std::move(condition), std::move(value), conditional()});
  }

  Syntax disjunction() { return left_to_right({"or"}, &Parser::conjunction); }
  Syntax conjunction() { return left_to_right({"and"}, &Parser::negation); }
  Syntax negation() { return accept("not") ? call("not", {negation()}) : comparison(); }

  // a < b < c is a < b and b < c.
  Syntax comparison() {
    Syntax left = sum();
    std::optional<Syntax> chain;
    while (at({"==", "!=", "<", "<=", ">", ">=", "in", "is", "not"})) {
      std::string_view symbol = advance();
      const bool negated = symbol == "not";
      if (negated) {
        expect(symbol = "in");
      } else if (symbol == "is") {
        symbol = accept("not") ? "!=" : "==";
      }
      Syntax right = sum();
      Syntax link = call(symbol, {std::move(left), right});
      link = negated ? call("not", {link}) : link;
      chain = chain ? call("and", {*chain, link}) : link;
      left = std::move(right);
    }
    return chain.value_or(left);
  }

  Syntax sum() { return left_to_right({"+", "-"}, &Parser::product); }
  Syntax product() { return left_to_right({"*", "/", "//", "%"}, &Parser::signed_term); }
  Syntax signed_term() { return accept("-") ? call("-", {{Kind::kNumber, "0", {}}, signed_term()}) : power(); }

  Syntax power() {
    Syntax base = postfix();
    return accept("**") ? call("**", {base, signed_term()}) : base;
  }

  Syntax postfix() {
    Syntax value = atom();
    while (at({".", "["})) {
      if (advance() == ".") {
        value = {Kind::kAttribute, word(), {value}};
        continue;
      }
      const Syntax first = at({":"}) ? name("None") : conditional();
      value = accept(":") ? call("[:]", {value, first, at({"]"}) ? name("None") : conditional()})
                          : call("[]", {value, first});
      expect("]");
    }
    return value;
  }

  Syntax item() {
    Syntax value = conditional();
    if (!accept("for")) {
      return value;
    }
    std::string variable = word();
    expect("in");
    Syntax sequence = disjunction();
    return {Kind::kGenerator, std::move(variable), {value, sequence, accept("if") ? disjunction() : name("True")}};
  }

  // `has_comma` tells (a,) from (a).
  std::vector<Syntax> items(std::string_view closing, bool& has_comma) {
    std::vector<Syntax> found;
    while (!at({closing})) {
      found.push_back(item());
      if (!accept(",")) {
        break;
      }
      has_comma = true;
    }
    expect(closing);
    return found;
  }

  Syntax atom() {
    bool has_comma = false;
    if (at({"(", "["})) {
      const bool square = advance() == "[";
      const std::vector<Syntax> found = items(square ? "]" : ")", has_comma);
      const bool single = found.size() == 1 && !has_comma && (!square || found[0].kind == Kind::kGenerator);
      return single ? found[0] : Syntax{Kind::kTuple, "", found};
    }
    if (token_.starts_with('"') || token_.starts_with('\'')) {
      const std::string_view quoted = advance();
      return {Kind::kText, std::string(quoted.substr(1, quoted.size() - 2)), {}};
    }
    if (!token_.empty() && is_digit(token_[0])) {
      return {Kind::kNumber, std::string(advance()), {}};
    }
    const std::string text = word();
    return accept("(") ? call(text, items(")", has_comma)) : name(text);
  }

  std::string_view whole_;
  std::string_view rest_;
  std::string_view token_;  // empty at the end
};

}  // namespace

Syntax parse_expression(std::string_view text) { return Parser(text).parse(); }

}  // namespace torch_npu::check
