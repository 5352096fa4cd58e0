"""Why a limit cannot vouch for a value, and the measurements that find that out."""
