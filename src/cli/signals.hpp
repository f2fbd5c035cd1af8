// Ends the command on Ctrl-C without leaving a compiler running, or its temporary folder behind.
#pragma once

namespace kachel::detail::cli {

/// After this, SIGINT makes a long call throw Interrupted. Half a second later, or at the next SIGINT, it ends the
/// process as usual.
void unwind_on_sigint();

/// Ends the process by SIGINT if one has come, which is how a shell knows to stop its script too.
void end_if_interrupted();

}  // namespace kachel::detail::cli
