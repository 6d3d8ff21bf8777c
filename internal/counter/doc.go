// Package counter keeps an integer column equal to Redis keys that an application changes with plain INCRBY. It is the
// only package that writes to PostgreSQL.
//
// # Stored state
//
//   - The base of a key is the part of the column that the key has already accounted for. So value - base is a change
//     to write back, and column - sum(bases) is a change that was made in SQL.
//   - The version of a key is its expiry (format.CounterVersion). Each write of preheat sets a new one.
//   - The marker of a slot is a key in that slot (one server counts as one slot). It holds two random tokens: the
//     one that PostgreSQL had recorded when the marker was last advanced, and a new one.
//   - The key index of a slot lists the keys that preheat has written there.
//   - The batch table is a log of the bases, the versions and the tokens. A batch commits only on top of the batch that
//     its writer knows as the latest, and in one transaction with its changes to the column.
//
// # Protocol
//
// A process that takes over, or that does not know whether its last batch committed, does step 1. A pass is steps 2
// to 8, with 4 to 8 repeated for each chunk of counters.
//
//  1. Replay the log, and commit an empty batch. No earlier writer can commit after that.
//  2. Read the rows of each bucket whose checksum is not that of the cached rows. Read the markers, and the masters' IDs.
//     Then confirm that the latest batch is still this writer's.
//  3. If a marker is older than its recorded token, commit that all keys of the slot are lost. Under after_loss: stop,
//     do so too if the slot's master was restarted or promoted. After any of that or step 1, delete the indexed keys
//     that have neither a state nor a row.
//  4. Read the values with MGET, and select the counters that may have changed. Then read the versions of their seeded keys.
//  5. In one script: advance the marker if it is as last seen and the master is one of step 2, which validates what
//     step 4 has read. Read the values and the versions of the other keys.
//  6. In one transaction: add value - base to the column, and record the new bases, the tokens and the pending writes.
//  7. In one script: advance the marker if it is as last seen, and make the pending writes, each with a new version.
//  8. Commit which writes were made. After the last chunk, commit the time until which all changes are written back,
//     and publish each master's format.SellingPermit, which reader's Take requires.
//
// A change that the checksums or MGET miss is late and not lost: all rows and all versions are read in turn.
//
// # Rows
//
// A key is bound to a RowID, by which step 6 finds its row; in a table without idColumns, to the key's columns. A counter
// is displaced if the query no longer gives its key for that row. A pass writes the displaced counters first:
//
//   - A key that the query does not give is retired: its last change is written back, and step 7 deletes it unless it has
//     changed again. prune is a pass with no rows.
//   - A key that the query gives for another row is moving. Steps 5 to 8 subtract its value, so that it sells no more, and are
//     repeated for the changes until then. A batch then binds it to the new row, whose value it gets as a change made in SQL.
//     Before that batch, a successor starts over.
//   - A RowID may have been reassigned if the table has another generation, if any row's value shows a reload, or if
//     isRenameCertain is false. A change whose key and RowID then lead to different rows is discarded, and under after_loss: stop
//     both rows' keys are lost. Only a row that shows a reload in another generation keeps the change with its key.
//
// # Faults
//
//   - Killed before 6: nothing was consumed, since 5 changes no counter. After 6: the bases committed with the column.
//     Between 6 and 8: the successor reads in the key's version whether the write was made.
//   - Frozen before 6 or 8: the successor's step 1 refuses the batch. Before 5 or 7: the successor advances the marker
//     before it relies on the slot, which refuses the script. The lease only avoids duplicate work.
//   - Lost reply of PostgreSQL: step 1 finds the batch, or prevents it. Of Redis: as after a kill. A script that
//     go-redis repeats finds the marker changed.
//   - PostgreSQL crash or failover: the column and the bases go back together, so the change is written again.
//   - Eviction, DEL or flush: the key is missing, or INCRBY has recreated it without the recorded version. It is lost.
//   - Redis goes back to a snapshot: if that is older than a value that step 6 has used, so is its marker. If it
//     is not, only the master's run_id or master_replid shows that later changes may be lost.
//   - A former master still accepts writes: it lacks the promoted replica, so Take stops when its permit expires.
//     The loss period includes that time, and no reseed precedes it.
package counter
