-- The made-up shop behind jobs.yaml, for `make demo` and compose.yaml.

CREATE TABLE products (
    id         bigint PRIMARY KEY,
    name       text NOT NULL,
    category   text NOT NULL,
    price      numeric(8, 2) NOT NULL,
    tags       text[] NOT NULL,
    sales      integer NOT NULL,
    updated_at timestamptz NOT NULL
);

INSERT INTO products
SELECT id,
       (ARRAY['Red', 'Oak', 'Steel', 'Linen', 'Pocket'])[1 + id % 5] || ' ' ||
           (ARRAY['kettle', 'lamp', 'trowel', 'tent'])[1 + id % 4] || ' ' || id,
       (ARRAY['kitchen', 'living', 'garden', 'outdoor'])[1 + id % 4],
       5 + id * 37 % 200 + 0.90,
       CASE WHEN id % 3 = 1 THEN '{sale}'::text[] ELSE '{}' END,
       10000000 / (id + 99),
       timestamptz '2027-01-01 00:00Z' - id * interval '1 minute'
FROM generate_series(1, 60000) AS id;

CREATE TABLE deals (
    campaign text,
    sku      text,
    stock    integer NOT NULL,
    PRIMARY KEY (campaign, sku)
);

INSERT INTO deals
SELECT campaign, 'SKU-' || n, 50 + n * 7 % 450
FROM unnest(ARRAY['bf-2027', 'spring-2028']) AS campaign, generate_series(1, 2000) AS n;

CREATE TABLE exchange_rates (
    currency text PRIMARY KEY,
    rate     numeric(10, 4) NOT NULL
);

INSERT INTO exchange_rates VALUES ('USD', 1.1000), ('GBP', 0.8500), ('CHF', 0.9500), ('JPY', 160.0000);

ANALYZE;
