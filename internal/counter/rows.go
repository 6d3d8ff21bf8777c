package counter

import (
	"context"
	"database/sql/driver"
	"fmt"
	"strconv"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// A row belongs to a bucket by a hash of its key. A bucket's checksum is the sum of each row's value times a weight
// from that hash and its RowID, so a writer can compute it after its own changes. The moduli keep a product and a sum within 63 bits.
const (
	bucketCount     = 1024
	weightMask      = 1<<31 - 1
	valueModulus    = 1_999_999_973
	checksumModulus = 1 << 62
)

type checksums [bucketCount]uint64

func getBucket(hash int64) int { return int(hash & (bucketCount - 1)) }

// addRows is the computation of checksumList.
func (c *checksums) addRows(hash, value, rowCount int64) {
	sum := &c[getBucket(hash)]
	*sum = (*sum + uint64(rowCount)*uint64((hash>>32&weightMask|1)*(value%valueModulus+valueModulus))) % checksumModulus
}

var checksumList = fmt.Sprintf("q.hash & %d, (sum((((q.hash >> 32) & %d) | 1) * (q.value %% %d + %[3]d)) %% %d)::int8",
	bucketCount-1, weightMask, valueModulus, int64(checksumModulus))

// rowQueries read a job's rows.
type rowQueries struct {
	jobQuery source.Query
	// rowsQuery gives the texts of the key's columns, and then the other fields of a queryRow.
	rowsQuery source.Query
	// checksumsQuery only selects the rows that rowsQuery reads, so it joins the table only for a RowID.
	checksumsQuery source.Query
	// differencesQuery gives the rows whose value in the job's query is not that of the column.
	differencesQuery source.Query
	// keyHash is SQL for the hash of the key of q.
	keyHash string
}

func (t *table) buildRowQueries(query source.Query, keyColumns source.Columns, valueColumn source.Column) rowQueries {
	var texts, keyParts, conditions []string
	for i, column := range keyColumns {
		texts, keyParts = append(texts, column.Text()), append(keyParts, pq.QuoteLiteral(t.job.Counter.Key.Literals[i]), column.Text())
		conditions = append(conditions, "t."+pq.QuoteIdentifier(column.Name)+" = "+column.Ref())
	}
	// Two rows that give one key must share a bucket.
	hash := "hashtextextended((" + strings.Join(keyParts[1:], " || ") + `) COLLATE "C", 0)`
	if len(keyColumns) == 1 && keyColumns[0].IsInteger() {
		hash = "hashint8extended(" + keyColumns[0].Ref() + ", 0)"
	}
	// The query only selects the rows. A value from a stale view, or from an expression, would look like a change made in SQL.
	value, join := "coalesce(t."+t.valueColumn+", 0)::int8", "JOIN "+t.name+" t ON "+strings.Join(conditions, " AND ")
	hasOtherValue := "coalesce(" + valueColumn.Text() + ", '0') <> " + value + "::text"
	rowHash, checksumJoin := hash+t.buildIDHash(), ""
	if len(t.idColumns) > 0 {
		checksumJoin = join
	}
	return rowQueries{
		jobQuery: query, keyHash: hash, differencesQuery: query.Select("1", join+" WHERE "+hasOtherValue),
		rowsQuery: query.Select(strings.Join(append(texts, t.buildRowID(), value, rowHash, hasOtherValue), ", "), join),
		checksumsQuery: query.Select(rowHash+" AS hash, coalesce("+valueColumn.Ref()+"::int8, 0) AS value", checksumJoin+" OFFSET 0").
			Select(checksumList, "GROUP BY 1"),
	}
}

// checkQueryValues refuses a value such as `stock - reserved`, which the keys would not hold.
func (t *table) checkQueryValues(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	rowCount, err := t.db.CountRows(ctx, t.differencesQuery)
	if err != nil {
		return err
	}
	return t.newDifferenceError(rowCount)
}

// newDifferenceError returns nil if rowCount is 0.
func (t *table) newDifferenceError(rowCount int64) error {
	if rowCount == 0 {
		return nil
	}
	return fmt.Errorf("%w: in %s the query's value differs from column %s of %s, which is what the keys hold; select the column itself",
		runner.ErrRefused, human.FormatCount(rowCount, "row"), t.valueColumn, t.name)
}

func (t *table) readChecksums(ctx context.Context) (sums checksums, err error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	err = t.db.Read(ctx, t.checksumsQuery, func(row []driver.Value) error {
		if bucket, hasKey := row[0].(int64); hasKey {
			sums[bucket] = uint64(row[1].(int64))
		}
		return nil
	})
	return sums, err
}

// queryRow is a row of the query, with the value of the table.
type queryRow struct {
	rowReference
	value, hash   int64
	hasOtherValue bool
}

// readRows calls visit for each row of buckets, or for all rows if that is nil.
func (t *table) readRows(ctx context.Context, buckets []int, visit func(queryRow)) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	query := t.rowsQuery
	if buckets != nil {
		texts := make([]string, len(buckets))
		for i, bucket := range buckets {
			texts[i] = strconv.Itoa(bucket)
		}
		var placeholder string
		query, placeholder = query.Bind(jobs.FormatArray(texts))
		query.SQL += fmt.Sprintf(" WHERE %s & %d = ANY (%s::int8[])", t.keyHash, bucketCount-1, placeholder)
	}
	keyCount := 0
	return t.db.Read(ctx, query, func(values []driver.Value) error {
		keyCount += t.job.Counter.ShardCount
		texts, fields := copyTexts(values[:len(t.keyColumns)]), values[len(t.keyColumns):]
		visit(queryRow{rowReference{Row: texts, RowID: fields[0].(string), Generation: t.generation}, fields[1].(int64), fields[2].(int64), fields[3].(bool)})
		return t.checkKeyCount(keyCount)
	})
}

func copyTexts(values []driver.Value) []string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.(string)
	}
	return texts
}

func (t *table) checkKeyCount(keyCount int) error {
	if keyCount > maxKeyCount {
		return fmt.Errorf("the query's rows times shards (%d) exceed the limit of %d keys; select fewer rows", t.job.Counter.ShardCount, maxKeyCount)
	}
	return nil
}
